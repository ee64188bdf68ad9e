"""Traces branches and loops into a flat graph, with markers where they begin and end."""
