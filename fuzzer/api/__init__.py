"""The Python API. `fuzzer` exports its public names."""
