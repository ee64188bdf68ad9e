"""Imports the user's Python code, and records which files a build reads, for cache invalidation."""
