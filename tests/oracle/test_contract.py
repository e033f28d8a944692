"""What a kernel's author declares is excused, and nothing more."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer.model.contract import PrecisionContract
from fuzzer.model.verdict import SEVERITIES
from fuzzer.refs.catalogue import catalogue
from tests.api.drawn_ops import errors, verdict_on
from tests.oracle.cases import gaussian, make_case, with_gradient

TF32, HALF, FLUSH = (
    PrecisionContract("tf32"),
    PrecisionContract("half"),
    PrecisionContract(flush_to_zero=True),
)
FLOAT32 = ("float32",)


def outcome(function, case, contract=PrecisionContract()):  # noqa: B008
    verdict = verdict_on(catalogue()[case.op], function, case, contract)
    return verdict.severity if verdict.failed else verdict.status


def truncated(x):
    return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def rounded(x):
    return truncated((x.contiguous().view(torch.int32) + 2**12).view(torch.float32))


class Factors(TorchDispatchMode):
    """Narrows the factors of every matrix product, in both directions."""

    def __init__(self, narrow):
        super().__init__()
        self.narrow = narrow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            args = [self.narrow(a) for a in args]
        return func(*args, **(kwargs or {}))


def with_factors(narrow, function):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = [x.detach().requires_grad_() for x in inputs]
            with torch.enable_grad(), Factors(narrow):
                ctx.output = function(*ctx.inputs)
            return ctx.output.detach()

        @staticmethod
        def backward(ctx, head):
            with Factors(narrow):
                return torch.autograd.grad(ctx.output, ctx.inputs, head)

    return Kernel.apply


def mm(narrow):
    return lambda a, b: with_factors(narrow, torch.mm)(a, b)


def conv1d(narrow):
    def as_product(x, w):
        return w.flatten(1) @ x.unfold(-1, w.shape[-1], 1).transpose(-1, -2).flatten(-3, -2)

    return lambda x, w: with_factors(narrow, as_product)(x, w)


def attention(narrow):
    def plain(q, k, v):
        return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v

    return lambda q, k, v: with_factors(narrow, plain)(q, k, v)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "kernel", "narrow"),
    [
        ("mm", mm, truncated),
        ("mm", mm, rounded),
        ("conv1d", conv1d, truncated),
        ("scaled_dot_product_attention", attention, truncated),
    ],
)
def test_tf32_is_an_error_unless_declared(name, kernel, narrow, direction):
    search = (catalogue()[name], kernel(narrow), 16, direction, FLOAT32)
    assert next(errors(*search), None)
    assert not list(errors(*search, contract=TF32))


def test_the_worst_truncation_passes_as_tf32():
    almost = 1 + 2.0**-10 - 2.0**-23
    case = make_case("mm", input=np.full((9, 300), almost), mat2=np.full((300, 9), almost))
    assert outcome(mm(truncated), case, TF32) == "passed"


def test_tf32_does_not_excuse_bfloat16_factors():
    case = make_case("mm", input=gaussian(32, 2), mat2=gaussian(2, 32, seed=1))
    assert outcome(mm(truncated), case, TF32) == "passed"
    assert outcome(mm(lambda x: x.bfloat16().float()), case, TF32) == "accuracy"


@pytest.mark.parametrize(
    ("length", "fill", "severity"),
    [(528, gaussian, "error"), (40_001, lambda *s: np.ones(s), "accuracy")],
)
def test_tf32_does_not_excuse_a_dropped_block(length, fill, severity):
    def kernel(a, b):
        whole = a.shape[1] // 32 * 32
        return mm(truncated)(a[:, :whole], b[:whole])

    case = make_case("mm", input=fill(4, length), mat2=fill(length, 4))
    assert outcome(kernel, case, TF32) == severity


def test_tf32_excuses_nothing_outside_a_matrix_product():
    case = make_case("rms_norm", input=gaussian(4, 8), normalized_shape=(8,), eps=1e-5)

    def kernel(x, normalized_shape, eps):
        return F.rms_norm(truncated(x), normalized_shape, eps=eps)

    assert outcome(kernel, case, TF32) == "error"


def half_softmax(x, dim):
    e = (x - x.detach().amax(dim, keepdim=True)).exp() if x.numel() else x
    return e / e.sum(dim, keepdim=True)


def half_layer_norm(x, normalized_shape, eps=1e-5):
    dims = tuple(range(-len(normalized_shape), 0))
    count = np.prod(normalized_shape)
    centred = x - x.sum(dims, keepdim=True) / count
    return centred * ((centred * centred).sum(dims, keepdim=True) / count + eps).rsqrt()


def half_mv(matrix, vector):
    total = matrix.new_zeros(len(matrix))
    for part in (matrix * vector).split(max(len(vector) // 64, 1), 1):
        total = total + part.sum(1)
    return total


STEPWISE = {
    "softmax": lambda to: lambda x, dim: half_softmax(x.to(to or x.dtype), dim).to(x.dtype),
    "layer_norm": lambda to: (
        lambda x, normalized_shape: half_layer_norm(x.to(to or x.dtype), normalized_shape).to(
            x.dtype
        )
    ),
    "mv": lambda to: lambda a, b: half_mv(a.to(to or a.dtype), b.to(to or a.dtype)).to(a.dtype),
    "silu": lambda to: lambda x: (lambda h: h / (1 + (-h).exp()))(x.to(to or x.dtype)).to(x.dtype),
    "hypot": lambda to: (
        lambda a, b: (a.to(to or a.dtype) ** 2 + b.to(to or a.dtype) ** 2).sqrt().to(a.dtype)
    ),
    "floor": lambda to: lambda x: x.to(to or x.dtype).floor().to(x.dtype),
    "argmax": lambda to: lambda x: x.to(to or x.dtype).argmax(),
}


@pytest.mark.parametrize("name", STEPWISE)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_arithmetic_is_an_error_unless_declared(name, precision):
    search = (catalogue()[name], STEPWISE[name](getattr(torch, precision)), 40, "forward", FLOAT32)
    assert next(errors(*search), None)
    assert not list(errors(*search, contract=PrecisionContract(precision)))


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "mv", "silu"])
def test_half_covers_gradients_in_the_cases_own_dtype(name):
    search = (catalogue()[name], STEPWISE[name](None), 20, "backward", ("float16", "bfloat16"))
    assert not list(errors(*search, contract=HALF))


def test_overflow_of_float16_arithmetic_is_no_error():
    case = make_case("mv", "float16", input=[[300.0, 300.0, 1.0]], vec=[300.0, -300.0, 1.0])
    assert outcome(half_mv, case, HALF) != "error"
    case = make_case("hypot", "float16", input=[300.0], other=[4.0])
    assert outcome(STEPWISE["hypot"](None), case) == "error"
    assert outcome(STEPWISE["hypot"](None), case, HALF) == "edge"


def test_float16_does_not_excuse_bfloat16_or_a_wrong_formula():
    case = make_case("silu", input=gaussian(200))
    assert outcome(STEPWISE["silu"](torch.float16), case, HALF) == "passed"
    assert outcome(lambda x: x * torch.sigmoid(1.1 * x), case, HALF) == "error"
    case = make_case("exp", input=gaussian(200) / 8)
    assert outcome(lambda x: x.bfloat16().exp().float(), case, HALF) != "passed"
    case = make_case("layer_norm", "float16", input=gaussian(4, 8), normalized_shape=(8,))

    def unbiased(x, normalized_shape):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)

    assert outcome(half_layer_norm, case, HALF) == "passed"
    assert outcome(unbiased, case, HALF) == "error"


def flush(x):
    return torch.where(x.abs() < torch.finfo(x.dtype).smallest_normal, x * 0, x)


FLUSHING = {
    "mul": lambda a, b: flush(flush(a) * flush(b)),
    "log": lambda x: flush(x).log(),
    "ceil": lambda x: flush(x).ceil(),
    "exp": lambda x: flush(x.exp()),
    "silu": lambda x: flush(x * flush(x.float().sigmoid())).to(x.dtype),
    "mv": lambda a, b: flush(flush(flush(a).float() * flush(b).float()).sum(1).to(a.dtype)),
    "softmax": lambda x, dim: flush(x.softmax(dim)),
    "amax": lambda x, dim: flush(x).amax(dim),
}


@pytest.mark.parametrize(
    "case",
    [
        make_case("mul", input=[1e-40, 1e-20], other=[1e30, 1e-20]),
        make_case("mul", "float16", input=[1e-5, 1e-3], other=[1e3, 1e-2]),
        make_case("log", input=[1e-40, -1e-40, 2.0]),
        make_case("ceil", "bfloat16", input=[1e-39, 2.5]),
        make_case("exp", input=[-90.0, 1.0]),
        make_case("silu", input=[-88.0, 1.0]),
        make_case("mv", input=[[1e-40, 0.0], [0.0, 1e-20], [1.0, 1.0]], vec=[1e30, 1e-20]),
        make_case("mv", "float16", input=[[1e-5, 0.0], [1.0, 1.0]], vec=[1e3, 1.0]),
        make_case("softmax", input=[0.0, -90.0], dim=0),
        make_case("softmax", "float16", input=[0.0, -11.0], dim=0),
        make_case("amax", input=[[1e-40, -1.0], [1.0, 2.0]], dim=1),
    ],
    ids=lambda case: f"{case.op}-{case.dtype}",
)
def test_a_declared_flush_passes_outright(case):
    assert outcome(FLUSHING[case.op], case) in SEVERITIES
    all_zeros = case.op == "mul"  # once flushed, and zeros prove nothing
    assert outcome(FLUSHING[case.op], case, FLUSH) in ("passed", *["inconclusive"] * all_zeros)


def test_a_flush_excuses_no_normal_number():
    def too_eager(x):
        return torch.where(x.abs() < 1e-3, 0, x)

    case = make_case("exp", "float16", input=[-8.0, 1.0])
    assert outcome(lambda x: too_eager(x.exp()), case, FLUSH) == "error"
    case = make_case("softmax", "float16", input=[0.0, -8.0], dim=0)
    assert outcome(lambda x, dim: too_eager(x.softmax(dim)), case, FLUSH) == "accuracy"


def off_by(ulps, function):
    """Moves each result that many numbers away from zero."""

    def kernel(*args):
        exact = function(*(a.double() if torch.is_tensor(a) else a for a in args))
        result = exact.to(args[0].dtype)
        integer = torch.int32 if result.itemsize == 4 else torch.int16
        return (result.view(integer) + ulps).view(result.dtype)

    return kernel


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("off", "budget", "expected"),
    [(0, 0.5, "passed"), (1, 0.5, "error"), (2, 1, "error"), (40, 90, "passed"), (99, 90, "error")],
)
def test_a_budget_is_a_contract_for_a_pointwise_result(dtype, off, budget, expected):
    case = make_case("sin", dtype, input=gaussian(2000) + 0.01)
    assert outcome(off_by(off, torch.sin), case, PrecisionContract(ulps=budget)) == expected


def test_a_budget_holds_where_the_usual_allowance_is_lenient():
    case = make_case("gelu", input=[-5.0, 1.0])

    def kernel(x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

    assert outcome(kernel, case) == "accuracy"
    assert outcome(kernel, case, PrecisionContract(ulps=100)) == "error"


def test_truncation_is_within_a_budget_of_one():
    case = make_case("exp", "bfloat16", input=gaussian(4000) * 3)

    def kernel(x):
        return (x.float().exp().view(torch.int32) >> 16).short().view(torch.bfloat16)

    assert outcome(kernel, case) == "error"
    assert outcome(kernel, case, PrecisionContract(ulps=1)) == "passed"


def test_elsewhere_a_budget_only_raises_the_floor():
    case = make_case("softmax", input=gaussian(8, 32) / 8, dim=1)
    assert outcome(off_by(900, torch.softmax), case) == "error"
    assert outcome(off_by(900, torch.softmax), case, PrecisionContract(ulps=1000)) == "passed"
    assert outcome(off_by(3000, torch.softmax), case, PrecisionContract(ulps=1000)) in SEVERITIES
    assert outcome(off_by(9000, torch.softmax), case, PrecisionContract(ulps=1000)) == "error"
    assert outcome(off_by(2, torch.softmax), case, PrecisionContract(ulps=0.5)) == "passed"
    case = make_case("exp", input=gaussian(50) / 8, grad_output=gaussian(50, seed=1))
    for off, budget, expected in [
        (900, 2000, "passed"),
        (2, 0.5, "passed"),
        (20000, 2000, "error"),
    ]:
        kernel = with_gradient(torch.exp, off_by(off, lambda x, g: g * x.exp()))
        assert outcome(kernel, case, PrecisionContract(ulps=budget)) == expected
