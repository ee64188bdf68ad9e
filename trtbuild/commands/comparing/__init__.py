"""Implements the three checks of `trtbuild compare`: interface, results and speed.

Each check is called a gate, since it can fail the command. `changes` lists other differences.
"""
