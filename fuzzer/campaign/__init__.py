"""The driver: gives batches to workers, and records what comes back."""
