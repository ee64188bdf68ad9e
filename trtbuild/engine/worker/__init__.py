"""Builds, checks and times plans in a child process, so that a TensorRT crash is survivable."""
