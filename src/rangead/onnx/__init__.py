"""Guards inside ONNX graphs. Nothing here imports torch."""

from rangead.support.extras import require

require("onnx", "onnx", "onnxruntime")
