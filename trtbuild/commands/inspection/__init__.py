"""What an ONNX file, a plan or this machine is, with no recipe to go by."""
