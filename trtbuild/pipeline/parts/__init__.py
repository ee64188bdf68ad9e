"""Recipes with `kv_cache` or `split`.

One stage divides the model. Each part then goes through the usual stages as a recipe of its own,
and the parts are checked together, called as their user calls them.
"""
