"""Handles near ties: scores so close that rounding can flip an ArgMax, TopK, NMS or threshold."""
