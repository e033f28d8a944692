"""The Python API. `ulpfuzz` exports its public names."""
