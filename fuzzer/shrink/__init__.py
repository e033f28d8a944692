"""Makes a failed case small, and finds what the failure needs."""
