"""Builds and runs TensorRT plans. Only this package imports TensorRT.

`worker/` builds, checks and times plans in a child process. `runtime/` implements `Engine`, which
loads TensorRT into the caller's process.
"""
