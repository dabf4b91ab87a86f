"""Guarding a PyTorch model, with hooks."""

from rangead.support.extras import require

require("torch", "torch")
