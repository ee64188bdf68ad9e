"""Works out the shapes of a graph's tensors. docs/architecture.md says which way to use when."""
