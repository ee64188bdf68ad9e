"""Caches each stage's result under a hash of everything that the result depends on."""
