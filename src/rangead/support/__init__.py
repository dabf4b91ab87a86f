"""Plumbing that knows nothing of guards."""
