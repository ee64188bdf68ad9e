"""Runs a Python function statement by statement, so that a trace can follow its control flow."""
