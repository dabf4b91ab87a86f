"""Guarding a causal language model: its tokens, a user's message to it, and what it generates."""

from rangead.support.extras import require

require("torch", "torch")
