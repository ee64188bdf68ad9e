"""Implements the export stage, which turns the user's model into verified fp32 ONNX graphs."""
