"""Finds where a torch model branches on its input sizes, so that every branch gets checked."""
