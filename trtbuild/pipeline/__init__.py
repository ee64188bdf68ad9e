"""Runs the stages of a build, from a recipe to its output folder. Start reading at `build.py`."""
