"""Takes a recipe through the stages to its output folder. Start reading at `build.py`."""
