"""Explains why a model failed to export or to build, and suggests a fix."""
