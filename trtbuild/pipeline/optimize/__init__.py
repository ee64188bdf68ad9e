"""Builds and times variants of a plan: without a failing pass, tuned, or with shape buckets."""
