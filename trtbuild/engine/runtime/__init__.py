"""Implements `trtbuild.Engine`, which runs a plan in the caller's process."""
