"""Passes that move communication behind compute."""
