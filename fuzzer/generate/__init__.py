"""Draws the structure of a case and fills it with values."""
