"""Linear attention and state-space scans, with flash-linear-attention's and Mamba's arguments."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.choices import Choices
from fuzzer.refs.constrained import holding
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import FLAG, Spec, floats, one_of, tensor

ops = Family("recurrences")

WithState = tuple[Tensor, Tensor | None]

_MOST_STEPS = 260  # past a chunk of 256: the reference takes them one at a time
_STEP_ELEMENTS = 24  # what a step costs, however small
_WITH_STATE = Composite(("output", "final_state"), ("final_state",), {"final_state": ("float32",)})


def _steps(d: Choices, *state: int) -> int:
    steps = d.size("time", most=_MOST_STEPS)
    d.result_elements = steps * max(torch.Size(state).numel(), _STEP_ELEMENTS)
    return steps


def _silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def _by_token(last: str = "", **options: Any) -> Spec:
    def shape(d: Choices) -> tuple[int, ...]:
        batch, heads = d.size("batch"), d.size("heads")
        steps = _steps(d, batch, heads, d.size("key_width"), d.size("value_width"))
        return batch if d["cu_seqlens"] is None else 1, steps, heads, *map(d.size, last.split())

    return tensor(shape, **options)


@ops.composite(
    _WITH_STATE,
    cu_seqlens=holding(
        "offsets", tensor("batch+1", dtypes=("int64",), within=lambda d: (0, _steps(d)))
    ),
    q=_by_token("key_width"),
    k=holding("unit", _by_token("key_width")),
    v=_by_token("value_width"),
    g=_by_token(dtypes=("float32",), within=(-8, 0)),
    beta=_by_token(within=(0, 1)),
    scale=floats(0.01, 2),
    initial_state=tensor("batch heads key_width value_width", dtypes=("float32",)),
    output_final_state=FLAG,
)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> WithState:
    """`g` is the logarithm of the decay. With `cu_seqlens`, one row holds all the sequences."""
    starts = [0] if cu_seqlens is None else cu_seqlens[:-1].tolist()
    q, decays = q * (q.shape[-1] ** -0.5 if scale is None else scale), g.exp()
    outputs, states = [], []
    for i, (start, end) in enumerate(pairwise([*starts, q.shape[1]])):
        state = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3])
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[i : i + 1]
        for t in range(start, end):
            key, state = k[:, t, :, :, None], state * decays[:, t, :, None, None]
            state = state + key * (beta[:, t, :, None, None] * (v[:, t, :, None] - key.mT @ state))
            outputs.append(q[:, t, :, None] @ state)
        states.append(state)
    return torch.cat(outputs, 2).transpose(1, 2), torch.cat(states) if output_final_state else None


def _by_channel(d: Choices) -> tuple[int, ...]:
    return (
        d.size("batch"),
        d.size("channels"),
        _steps(d, *map(d.size, ("batch", "channels", "state"))),
    )


def _step_sizes(d: Choices) -> tuple[float, float]:
    """A negative one would make the state grow without bound."""
    return -8 * d["delta_softplus"], 8


_BY_STATE = tensor(lambda d: (d.size("batch"), d.size("state"), _by_channel(d)[2]))


@ops.composite(
    _WITH_STATE,
    delta_softplus=FLAG,
    u=tensor(_by_channel),
    delta=tensor(_by_channel, within=_step_sizes),
    A=tensor("channels state", dtypes=("float32",), within=(-16, 0)),
    B=_BY_STATE,
    C=_BY_STATE,
    D=tensor("channels", dtypes=("float32",)),
    z=tensor(_by_channel),
    delta_bias=tensor("channels", dtypes=("float32",), within=_step_sizes),
    return_last_state=FLAG,
)
def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> WithState:
    with wide():
        delta = delta if delta_bias is None else delta + delta_bias[:, None]
        delta = delta.exp().log1p() if delta_softplus else delta
        decays = (delta[:, :, None] * A[..., None]).exp()
        inputs = (delta * u)[:, :, None] * B[:, None]
        states = [inputs[..., 0]]
        for t in range(1, u.shape[-1]):
            states.append(states[-1] * decays[..., t] + inputs[..., t])
    y = (torch.stack(states, -1) * C[:, None]).sum(2)
    y = y if D is None else y + u * D[:, None]
    return y if z is None else y * _silu(z), states[-1] if return_last_state else None


def _width(d: Choices) -> int:
    return d.integer("width", 2, 4)


@ops.composite(
    Composite(("output", "final_states"), ("final_states",)),
    x=tensor("batch channels time"),
    weight=tensor(lambda d: (d.size("channels"), _width(d))),
    bias=tensor("channels"),
    initial_states=tensor(lambda d: (d.size("batch"), d.size("channels"), _width(d) - 1)),
    return_final_states=FLAG,
    activation=one_of("silu", "swish"),
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> WithState:
    """A state is the last inputs that the filter has seen, oldest first."""
    width = weight.shape[1]
    past = x.new_zeros(*x.shape[:2], width - 1) if initial_states is None else initial_states
    seen = torch.cat([past, x], -1)
    y = (seen.unfold(-1, width, 1) * weight[:, None]).sum(-1)
    y = y if bias is None else stored(y) + bias[:, None]
    return _silu(y) if activation else y, seen[..., 1 - width :] if return_final_states else None
