"""Speeds up a working torch program: `record`, `run`, `compile` and `attach`.

`recording/` turns the calls that a program makes into recipes, and `swapping/` answers those calls
with the plans that were built. The files beside them describe a call for both.
"""
