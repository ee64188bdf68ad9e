"""One file for each stage: the settings that it takes, its cache key, and the call that does it."""
