"""Thin bridges to other libraries. Each needs the extra of its name."""
