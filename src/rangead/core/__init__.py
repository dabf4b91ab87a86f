"""Ranges, views, thresholds and the saved file. Nothing here knows a model framework."""
