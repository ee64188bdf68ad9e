"""The stages of a build, one in each file, with the stage's settings and its cache key."""
