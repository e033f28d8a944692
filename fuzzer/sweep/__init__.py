"""Sweeps: runs a pointwise kernel on every input, and decides when each shard is run."""
