"""Loads a kernel, and reads its limits and how it is called."""
