"""Sensor series: causal filters in front of a table's network, and the patterns that readings keep to."""
