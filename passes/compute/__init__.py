"""Passes that rewrite arithmetic."""
