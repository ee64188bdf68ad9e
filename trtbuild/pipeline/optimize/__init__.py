"""Builds and times variants of a part: without a failing pass, tuned, or with buckets."""
