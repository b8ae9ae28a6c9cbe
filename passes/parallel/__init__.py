"""Passes that split a step along further mesh axes."""
