"""Runs built plans in place of the modules of a torch program."""
