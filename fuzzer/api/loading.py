"""`load`: a campaign as Arrow tables, and its failures as tensors."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fuzzer.model.case import Case
from fuzzer.refs.encoding import encode
from fuzzer.refs.errors import InputError, known_word
from fuzzer.refs.rounding import Array
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.schema import SCHEMAS
from fuzzer.triage.findings import find, read_findings
from fuzzer.triage.known import Known
from fuzzer.triage.standing import standings

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class StoredCase:
    """One call. The last three are float64 arrays, or None if no value was at fault."""

    op: str
    direction: str
    tensors: "dict[str, torch.Tensor | float]"
    arguments: dict[str, Any]
    earlier: "tuple[StoredCase, ...]" = ()
    output: str = ""
    actual: Array | None = None
    expected: Array | None = None
    allowance: Array | None = None


class Campaign:
    def __init__(self, source: Campaigns) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<campaign in {self._source.location}>"

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """One of the tables of docs/format.md, as it is now."""
        name = known_word("table", name, tuple(SCHEMAS))
        names = tuple(SCHEMAS[name].names)
        return self._source.read(
            name, columns and [known_word("column", c, names) for c in columns]
        )

    def findings(self) -> pa.Table:
        """What `ulpfuzz triage --json` gives, worst first."""
        found = standings(self._source, read_findings(self._source), Known())
        return pa.Table.from_pylist([standing.as_json() for standing in found])

    def case(self, id: str, device: "str | torch.device" = "cpu") -> StoredCase:
        """Of a finding or of one failure, with every tensor's bits, strides and offset."""
        failure = find(self._source, id)[1]
        results: dict[str, Any] = {"output": failure.verdict.output}
        if mismatch := failure.verdict.mismatch:
            results |= {n: getattr(mismatch, n) for n in ("actual", "expected", "allowance")}
        return _rebuilt(failure.case, device, **results)


def _rebuilt(case: Case, device: "str | torch.device", **results: Any) -> StoredCase:
    import torch

    from fuzzer.execute.buffers import Guarded

    tensors: dict[str, torch.Tensor | float] = {}
    for name, t in case.tensors.items():
        if t.as_scalar:
            tensors[name] = float(t.values)
        else:
            place = (t.shape, t.dtype, t.layout, case.poison, torch.device(device))
            tensors[name] = Guarded(encode(t.values, t.dtype), *place).tensor.requires_grad_(t.grad)
    earlier = tuple(_rebuilt(each, device) for each in case.earlier)
    return StoredCase(case.op, case.direction, tensors, case.arguments, earlier, **results)


def load(*locations: str | os.PathLike[str]) -> Campaign:
    """Opens one or more campaign folders or URIs. Nothing in them is run."""
    if not locations:
        raise InputError('load needs a campaign; write it like load("ulpfuzz-out/nightly")')
    return Campaign(Campaigns.open(*(os.fspath(location) for location in locations)))
