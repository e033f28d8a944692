"""A case as a table that a reviewer can read, and that gives it back bit for bit."""

import base64
import json
import math
import zlib
from typing import Any

import numpy as np

from fuzzer.model.case import DIRECTIONS, Case, Layout, Operand, contiguous_strides
from fuzzer.refs.dtypes import COMPLEX_DTYPES, any_dtype, is_float
from fuzzer.refs.encoding import bits_dtype, decode, encode
from fuzzer.refs.errors import known_word
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array, round_to, shortest
from fuzzer.store.toml import lowered

_MOST_LISTED = 64
_MOST_ELEMENTS = 2**28
_FLAGS = ("grad", "masks", "as_scalar")


def period_of(bits: Array) -> int:
    """The length of the shortest start that gives the whole when it is repeated."""
    starts = np.flatnonzero(bits[1 : bits.size // 2 + 1] == bits[:1])[:4096] + 1
    fitting = (
        int(n)
        for n in starts
        if bits[n : n + 64].tobytes() == bits[: min(64, bits.size - n)].tobytes()
    )
    return next((n for n in fitting if np.array_equal(bits[n:], bits[:-n])), bits.size)


def case_table(case: Case) -> dict[str, Any]:
    optional = {
        "inplace": case.inplace,
        "poison": case.poison,
        "config": case.config,
        "earlier": list(map(case_table, case.earlier)),
    }
    return {
        **{name: getattr(case, name) for name in ("op", "direction", "dtype", "result_dtype")},
        "arguments": json.dumps(case.arguments),  # TOML has no None
        **{name: value for name, value in optional.items() if value},
        "tensor": [_tensor_table(name, operand) for name, operand in case.tensors.items()],
    }


def _tensor_table(name: str, operand: Operand) -> dict[str, Any]:
    table: dict[str, Any] = {"name": name, "dtype": operand.dtype, "shape": list(operand.shape)}
    layout, flat = operand.layout, operand.values.ravel()
    if layout != Layout("contiguous", contiguous_strides(operand.shape)):
        table |= {"layout": layout.kind, "strides": list(layout.strides), "offset": layout.offset}
    table |= {flag: True for flag in _FLAGS if getattr(operand, flag)}
    bits = encode(flat, operand.dtype)
    period = period_of(bits)
    if period > _MOST_LISTED or operand.dtype in COMPLEX_DTYPES:  # TOML has no such numbers
        return table | {"zlib": base64.b64encode(zlib.compress(bits[:period].tobytes())).decode()}
    values = flat[:period].tolist()
    has_floats = is_float(operand.dtype)
    return table | {
        "values": [float(shortest(v, operand.dtype)) if has_floats else v for v in values]
    }


def case_from(table: dict[str, Any]) -> Case:
    table = lowered(table)
    arguments = json.loads(table["arguments"])
    return Case(
        table["op"],
        known_word("direction", table["direction"], DIRECTIONS),
        any_dtype(table["dtype"]),
        any_dtype(table["result_dtype"]),
        {tensor["name"]: _operand(tensor) for tensor in map(lowered, table["tensor"])},
        {name: tuple(v) if isinstance(v, list) else v for name, v in arguments.items()},
        bool(table.get("inplace")),
        int(table.get("poison", 0)),
        tuple(map(case_from, table.get("earlier", ()))),
        dict(table.get("config", {})),
    )


def _operand(table: dict[str, Any]) -> Operand:
    dtype, shape = any_dtype(table["dtype"]), tuple(map(int, table["shape"]))
    strides = tuple(map(int, table.get("strides", contiguous_strides(shape))))
    layout = Layout(table.get("layout", "contiguous"), strides, int(table.get("offset", 0)))
    size = math.prod(shape)
    if size > _MOST_ELEMENTS or len(strides) != len(shape) or min((*shape, *strides, 0)) < 0:
        raise ValueError(f"{table['name']} has an impossible shape or strides")
    if "zlib" in table:
        try:
            raw = zlib.decompressobj().decompress(base64.b64decode(table["zlib"]), 16 * size + 1)
        except zlib.error as error:
            raise ValueError(f"the data of {table['name']} is damaged ({error})") from None
        values = decode(np.frombuffer(raw, bits_dtype(dtype)), dtype)
    elif is_float(dtype):
        values = round_to(np.array(table["values"], np.float64), FORMATS[dtype])
    else:
        values = np.array(table["values"], bool if dtype == "bool" else np.int64)
    if values.size > size or (size and not values.size):
        raise ValueError(f"{table['name']} has {values.size} values for {size} elements")
    return Operand(dtype, np.resize(values, shape), layout, *(bool(table.get(f)) for f in _FLAGS))
