"""Finds the near ties at which an ArgMax, TopK, NMS or threshold may go either way."""
