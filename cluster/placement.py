"""Where the actors go: one on each accelerator, or on each core where there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzer.refs.errors import InputError

# Ray's resource for each of torch's device types. The first type is the resource's default.
_RESOURCES = {"cuda": "GPU", "xpu": "GPU", "npu": "NPU", "hpu": "HPU", "xla": "TPU", "cpu": "CPU"}


@dataclass(frozen=True)
class Seat:
    node_id: str
    device: str  # as the actor sees it: Ray hides all the node's other accelerators
    resource: str
    amount: float


def seats(
    nodes: Sequence[Mapping[str, Any]], device: str | None, workers: int | None
) -> list[Seat]:
    """`nodes` is what `ray.nodes()` gives. More workers than devices share them evenly."""
    alive = [node for node in nodes if node["Alive"]]

    def units(kind: str) -> list[str]:
        resource = _RESOURCES.get(kind, kind.upper())
        ranks = [
            (i, n["NodeID"]) for n in alive for i in range(int(n["Resources"].get(resource, 0)))
        ]
        return [node_id for _, node_id in sorted(ranks)]  # so that a few workers span the nodes

    kind = device.partition(":")[0] if device else next((k for k in _RESOURCES if units(k)), "cpu")
    resource, available = _RESOURCES.get(kind, kind.upper()), units(kind)
    if not available:
        offered = sorted({r for n in alive for r in n["Resources"] if r in _RESOURCES.values()})
        raise InputError(
            f"device {kind!r} needs Ray's {resource} resource, and the cluster has only "
            f"{', '.join(offered) or 'a head with none'}; choose another --device"
        )
    count = workers or len(available)
    sharing = -(-count // len(available))
    amount = int(10_000 / sharing) / 10_000  # Ray counts resources to four decimals
    return [Seat(available[i % len(available)], kind, resource, amount) for i in range(count)]
