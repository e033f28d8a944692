"""Loads kernels and runs a case through one, in guarded memory."""
