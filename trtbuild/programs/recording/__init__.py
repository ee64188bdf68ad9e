"""Turns the calls that a program makes to its modules into recipes and samples."""
