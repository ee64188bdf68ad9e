"""Converts a trtexec command to a recipe, and a recipe to a trtexec command."""
