"""Sensor series: a causal filter bank in front of the table guard."""
