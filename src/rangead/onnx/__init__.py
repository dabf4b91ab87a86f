"""Guards inside ONNX graphs. Nothing here imports torch."""
