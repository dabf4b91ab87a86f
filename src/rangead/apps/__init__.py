"""Guarding an app as it is written: a pipeline, an embedder, or any function that runs a PyTorch model."""

from rangead.support.extras import require

require("torch", "torch")
