"""Keeps a child process running kernels, and outlives whatever they do to it."""
