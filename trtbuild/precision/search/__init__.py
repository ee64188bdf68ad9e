"""Finds the fewest layers that must stay at a higher precision."""
