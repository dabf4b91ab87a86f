"""Guarding a PyTorch model through forward hooks."""
