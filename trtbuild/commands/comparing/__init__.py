"""Holds the three gates of `trtbuild compare` (interface, results, speed) and its change list."""
