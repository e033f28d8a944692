"""The tables of a campaign folder. docs/format.md describes each column."""

import pyarrow as pa

from fuzzer.model.verdict import SEVERITIES, STATUSES

FORMAT_VERSION = 2
VERSION_KEY = b"ulpfuzz.format_version"

_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_INTS, _TEXTS = pa.list_(_INT), pa.list_(_TEXT)
_TIME = pa.timestamp("ms", "UTC")

_TENSOR = pa.struct(
    {
        "name": _TEXT,
        "dtype": _TEXT,
        "shape": _INTS,
        "strides": _INTS,
        "offset": _INT,
        "layout": _TEXT,
        "data": pa.binary(),
        "requires_grad": _BOOL,
        "masks": _BOOL,
        "as_scalar": _BOOL,
    }
)
_INTERVAL = pa.struct(
    {
        "severity": _TEXT,
        **dict.fromkeys(("start", "end", "other_low", "other_high"), _FLOAT),
        **dict.fromkeys(("inputs", "first", "last"), _INT),
    }
)
_CALL = {
    "direction": _TEXT,
    "dtype": _TEXT,
    "result_dtype": _TEXT,
    "inputs": pa.list_(_TENSOR),
    "arguments": _TEXT,
    "inplace": _BOOL,
    "poison": _INT,
    "config": pa.map_(_TEXT, _TEXT),
}


def _schema(columns: dict[str, pa.DataType]) -> pa.Schema:
    every = {"id": _TEXT, **columns, "campaign": _TEXT, "time": _TIME}
    return pa.schema(every, metadata={VERSION_KEY: str(FORMAT_VERSION)})


def _texts(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _TEXT)


_SINCE_2 = {
    **_texts("cause", "reason", "source", "function", "family", "posed_problem"),
    "needs": _TEXTS,
    "severities": pa.map_(_TEXT, _TEXT),
}
ADDED_IN = dict.fromkeys((*_SINCE_2, "libraries"), 2)
"""The format that first had a column of this name, in any table. Before that it is null."""

_FAILURES = _schema(
    {
        **_texts("finding", "title", "kernel", "backend", "op"),
        **_texts("kind", "severity", "output", "message", "trigger", "fingerprint"),
        **_texts("fault", "effect", "calling"),
        **_SINCE_2,
        "oddity": _INT,
        **dict.fromkeys(("max_ulp", "excess", "rel_l1", "rel_l2", "rel_linf"), _FLOAT),
        "numel": _INT,
        **_CALL,
        "earlier_calls": pa.list_(pa.struct(_CALL)),
        "worst_index": _INTS,
        "got": _FLOAT,
        "expected": _FLOAT,
        "output_dtype": _TEXT,
        "output_shape": _INTS,
        **dict.fromkeys(("actual_data", "expected_data", "allowance_data"), pa.binary()),
        "passes_when": _TEXTS,
        "failing_dtypes": _TEXTS,
        "limit": _TEXT,
        "passes_on": _TEXTS,
        "fails_on": _TEXTS,
        "minimized": _BOOL,
        "reproduced": _INT,
        "tries": _INT,
        "kernel_path": _TEXT,
        "versions": pa.map_(_TEXT, _TEXT),
        **_texts("device", "hardware", "accelerator", "node", "unit"),
    }
)

SCHEMAS = {
    "failures": _FAILURES,
    "coverage": _schema(
        {
            **_texts("kernel", "backend", "op", "direction", "dtype", "layout"),
            **_texts("device", "accelerator"),
            **dict.fromkeys(("cases", "elements", *STATUSES), _INT),
            "ulp_histogram": _INTS,
            "norm_histogram": _INTS,
            "caught": _FLOAT,
            "seed": _INT,
        }
    ),
    "sweeps": _schema(
        {
            **_texts("kernel", "backend", "op", "direction", "dtype", "output", "accelerator"),
            "operands": _INT,
            "arguments": _TEXT,
            "exhaustive": _BOOL,
            "shards": _INTS,
            **dict.fromkeys(("shards_in_all", "judged", "correctly_rounded", *SEVERITIES), _INT),
            **dict.fromkeys(("max_ulp", "got", "expected"), _FLOAT),
            **dict.fromkeys(("worst_inputs", "binade_starts", "binade_max_ulp"), pa.list_(_FLOAT)),
            "binade_histograms": pa.list_(_INTS),
            "intervals": pa.list_(_INTERVAL),
            "problem": _TEXT,
        }
    ),
    "sightings": _schema({**_texts("finding", "fingerprint", "accelerator"), "count": _INT}),
    "targets": _schema(
        {
            **_texts("kernel", "backend", "op", "direction", "device"),
            "dtypes": _TEXTS,
            "narrowings": _TEXTS,
            "unjudged": pa.map_(_TEXT, _INT),
        }
    ),
    "progress": _schema(
        {
            **_texts("kernel", "backend", "op", "direction", "accelerator"),
            **dict.fromkeys(("steps", "next"), _INT),
            "deferred": _INTS,
            "skipped": pa.map_(_TEXT, _INT),
            "ahead": _TEXTS,
        }
    ),
    "solutions": _schema(
        {
            **_texts("problem", "solution", "digest", "verdict", "cause", "reason", "accelerator"),
            **dict.fromkeys(("findings", "failing", "sizes", "notes"), _TEXTS),
            **dict.fromkeys(("custom_kernels", "sandboxed"), _BOOL),
            **dict.fromkeys(("judged", "seed"), _INT),
            "seconds": _FLOAT,
        }
    ),
    "retrials": _schema(_texts("finding", "accelerator", "verdict", "severity")),
    "incidents": _schema({**_texts("kind", "place", "message"), "count": _INT}),
    "quarantined": _FAILURES,
    "runs": _schema(
        {
            **_texts("plan", "state", "node", "version"),
            "libraries": pa.map_(_TEXT, _TEXT),
            "seed": _INT,
            "started": _TIME,
            "seconds": _FLOAT,
        }
    ),
}
