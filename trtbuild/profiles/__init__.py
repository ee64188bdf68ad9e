"""Turns named dimensions into optimization profiles and into the shapes that are checked."""
