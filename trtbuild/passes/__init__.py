"""Graph rewrites. `registry.PASSES` is their one ordered list."""
