"""The stages in order, the work of each, and what happens to the result. Start at `stages.py`."""
