"""Builds and runs plans. Only this package imports TensorRT, and only in a child process."""
