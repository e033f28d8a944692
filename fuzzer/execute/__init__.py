"""Calls a kernel on guarded memory, and reports what happened."""
