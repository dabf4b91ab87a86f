"""Guarding image files, with a pretrained model that the guard names and opens itself."""
