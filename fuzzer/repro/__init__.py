"""Turns a stored failure into a script that needs only the kernel's own library."""
