"""The work of each stage. `pipeline` puts them in order, and imports one only if it must run."""
