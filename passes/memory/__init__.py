"""Passes that trade compute or transfers for memory."""
