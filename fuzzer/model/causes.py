"""The classes of cause by which findings are grouped."""

CAUSES = {
    "memory": "reads or writes memory that it should not, or leaves a result unwritten",
    "crash": "ends the process, hangs, or runs out of memory",
    "logic": "computes something else than the op",
    "race": "fails on some runs only",
    "state": "fails only after an earlier call",
    "exception": "raises on a valid call",
    "tf32": "rounds the factors of a float32 product to 10 bits",
    "half-accumulator": "keeps a running total in a half type",
    "half-overflow": "a step leaves float16's range",
    "unstable-formula": "cancels, overflows or underflows on large or small values",
    "special-values": "mishandles NaN or infinity",
    "precision": "rounds a step or a constant too coarsely",
    "unclassified": "the experiments that tell were not run",
}
"""The gravest first."""

_BY_KIND = {
    **dict.fromkeys(("out_of_bounds", "gap_read", "unwritten", "input_modified"), "memory"),
    **dict.fromkeys(("crash", "hang", "out_of_memory"), "crash"),
    **dict.fromkeys(("wrong_shape", "wrong_dtype", "invalid_index"), "logic"),
    "flaky": "race",
    "stateful": "state",
    "exception": "exception",
    "bias": "precision",
}


def evident_cause(kind: str) -> str:
    """What the kind of a failure tells by itself."""
    return _BY_KIND.get(kind, "unclassified")
