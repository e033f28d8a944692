"""Judges a solution of a KernelBench or FlashInfer-Bench problem. This runs in its sandbox."""
