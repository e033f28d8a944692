"""What the tests of the backends with views of their own have in common."""

from collections import defaultdict

import torch

from fuzzer.generate.layouts import ALIASING, WRITABLE
from fuzzer.kernels.backends import backend_kernel
from tests.cli.commands import rows, run_command

_UNARY = """
    cos sin tan acos asin atan sinh cosh tanh asinh acosh atanh square sqrt rsqrt reciprocal floor
    ceil log log2 log10 log1p exp expm1 round abs relu silu sigmoid logsigmoid softsign leaky_relu
    hardshrink softshrink elu celu mish hardtanh softplus hardsigmoid selu hardswish
"""
UNARY = _UNARY.split()

# The function that must make each, and its shape, strides and offset.
VIEWS = {
    "transposed": ("transpose", (3, 4), (1, 3), 0),
    "permuted": ("transpose", (2, 3, 4), (1, 8, 2), 0),
    "padded": ("as_strided", (23, 1, 13, 1), (520, 260, 20, 1), 0),
    "stepped and offset": ("as_strided", (5,), (3,), 7),
    "expanded": ("as_strided", (4, 3), (0, 1), 0),
    "overlapping": ("as_strided", (4, 3), (1, 1), 0),
}

_ARGUMENTS = {
    "celu": {"alpha": 2.0},
    "gelu": {"approximate": "tanh"},
    "hardshrink": {"lambd": 0.25},
    "hardtanh": {"min_val": -0.25, "max_val": 0.5},
    "leaky_relu": {"negative_slope": 0.5},
    "softplus": {"beta": 2.0},
    "softshrink": {"lambd": 0.25},
}


def strided(shape, strides, offset):
    """Distinct values, in memory that is otherwise NaN."""
    memory = torch.full((12_000,), torch.nan)
    places = torch.arange(len(memory)).as_strided(shape, strides, offset).unique()
    memory[places] = torch.linspace(0.1, 0.9, len(places))
    return memory.as_strided(shape, strides, offset)


def log_calls(monkeypatch, owner, name, log):
    function = getattr(owner, name)

    def logged(*args):
        log.append((name, args))
        return function(*args)

    monkeypatch.setattr(owner, name, logged)


def assert_agrees_with_torch(kernel, gradient=True):
    """On mild values, where only a wrong entry in the table would differ."""
    name = kernel.op.name
    values = torch.tensor([[-3.6, -0.7, -0.3], [0.2, 0.4, 0.8], [1.3, 2.2, 3.7]]).T
    required = (0.5, 2.0) if name == "threshold" else ()
    for optional in ({}, *([_ARGUMENTS[name]] if name in _ARGUMENTS else ())):
        x = values.clone().requires_grad_()
        expected = backend_kernel("torch", name).call(x, *required, **optional)
        (got,) = kernel.call(x, *required, **optional)
        pairs = [(got, expected)]
        if gradient:
            pairs.append([torch.autograd.grad(y, x, values.flip(0))[0] for y in (got, expected)])
        if kernel.inplace:
            kernel.inplace(changed := values.clone(), *required, **optional)
            pairs.append((changed, expected))
        defined = expected.isfinite()
        for ours, theirs in pairs:
            torch.testing.assert_close(ours[defined], theirs[defined], rtol=1e-3, atol=1e-3)


def assert_a_campaign_passes(backend, ops, cwd):
    result = run_command(
        *("run", "--backend", backend, "--ops", ",".join(ops), "--dtypes", "float32"),
        *("--no-ray", "--workers", 1, "--seed", 0, "--cases", 500 * len(ops), "--out", "out"),
        cwd=cwd,
    )
    assert result.status == 0, result.stdout + result.stderr
    layouts = defaultdict(set)
    for row in rows(cwd / "out", "coverage"):
        assert (row["backend"], row["unsupported"]) == (backend, 0)
        if row["passed"]:
            layouts[row["op"], row["direction"]].add(row["layout"])
    assert layouts.keys() == {(op, way) for op in ops for way in ("forward", "backward")}
    assert set().union(*layouts.values()) >= {"0-dim", *WRITABLE, *ALIASING}
