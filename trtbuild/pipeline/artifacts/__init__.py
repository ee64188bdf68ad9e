"""The output folder: writes a build there, and opens it again."""
