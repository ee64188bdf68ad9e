"""The checks of a finished graph or plan, which `build`, `verify` and `compare` share."""
