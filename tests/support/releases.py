"""Compares what a release stored with what is read from it today."""

import json
from pathlib import Path


def read(path):
    return json.loads(Path(path).read_bytes())


def is_within(old, new):
    """Whether `new` has all of `old`. Only a mapping may have gained something."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new
