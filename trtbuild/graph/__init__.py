"""What every stage needs of an onnx-graphsurgeon graph: files, shapes, walking and building."""
