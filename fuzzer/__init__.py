"""Fuzzing and differential testing for tensor kernels."""
