"""Formats results for the terminal, and as JUnit XML, Markdown and HTML."""
