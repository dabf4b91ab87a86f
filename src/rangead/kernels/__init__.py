"""Fused CPU loops. `core.expression` states the same computation for whole arrays."""
