"""Keeps each stage's result, by the content of all that it depends on."""
