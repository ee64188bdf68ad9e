"""Describes an ONNX file, a plan or this machine for `trtbuild inspect`, without a recipe."""
