"""Turns a recipe's dimension ranges into TensorRT optimization profiles and shapes to test."""
