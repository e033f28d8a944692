"""Each pointwise reference against mpmath, and against torch where torch is surely right."""

import dataclasses
import inspect
import math
import random

import mpmath as mp
import numpy as np
import pytest
import torch

from fuzzer.refs.calls import make_call
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.choices import Choices
from fuzzer.refs.exact import exact_derivative, exact_value
from fuzzer.refs.formats import FLOAT32, FLOAT64, FORMATS
from fuzzer.refs.ops import Pointwise
from fuzzer.refs.rounding import round_to

OPS = {name: op for name, op in catalogue().items() if isinstance(op.facts, Pointwise)}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)

# A sixteenth of a float32 ULP, so that a reference never decides a verdict. float64 kernels need
# less of it: mpmath settles their suspects.
TOLERANCE = FLOAT32.unit_roundoff / 16
UNDERFLOW = 1e-290
POINTS = 60


def draw_call(op, rng, extras=frozenset()):
    def source(name, choice):
        return rng.randint(choice.low, choice.clamp(3) if choice.kind == "size" else choice.high)

    return make_call(op, Choices(source, extras), "float64")


def in_order(op, call, tensors):
    given = op.defaults | call.arguments | tensors
    return [given[name] for name in op.parameters]


def harsh_value(meta, call, rng):
    """A float32 from anywhere in its range or next to a mark, or at times any float64."""
    if meta.dtype == "bool":
        return rng.random() < 0.5
    if meta.dtype not in FORMATS:
        return rng.randint(*meta.within)
    numbers = [value for value in call.arguments.values() if isinstance(value, float)]
    sign, fmt, kind = rng.choice((1, -1)), FLOAT32, rng.randrange(8)
    if kind < 2:
        mark = rng.choice([*meta.marks, sign, sign * 88.7, *(sign * n for n in numbers)])
        value = mark * (1 + rng.choice((-2, -1, 0, 1, 2, 1000, -1000)) * 2**-23)
    else:
        reach = {2: 2, 3: 4, 4: 10, 5: 30, 6: 149, 7: 1074}[kind]
        value = sign * 2 ** rng.uniform(-reach, min(reach, 1023))
        fmt = FLOAT64 if kind == 7 else FLOAT32
    if meta.domain and rng.random() < 0.8 and not meta.domain[0] <= value <= meta.domain[1]:
        value = abs(value) if meta.domain[1] == math.inf else 1 / abs(value)
    low, high = meta.within or (-fmt.largest, fmt.largest)
    if value < low:
        value = -value
    return float(round_to(np.array(min(max(value, low), high)), fmt))


@np.errstate(all="ignore")
def evaluate(function, op, call, point):
    return function(*in_order(op, call, {name: np.array(v) for name, v in point.items()}))


def slopes(op, call, point):
    """The declared derivatives by parameter, less those that are None."""
    if op.facts.derivative is None:
        return {}
    result = evaluate(op.facts.derivative, op, call, point)
    names = [name for name in op.parameters if name in call.metas]
    pairs = zip(names, result if isinstance(result, tuple) else (result,), strict=True)
    return {name: slope for name, slope in pairs if slope is not None}


def close(got, exact):
    got, exact = float(got), float(exact)
    if math.isnan(exact):  # mpmath does not tell a pole from a point outside the domain
        return not math.isfinite(got)
    if math.isinf(exact):
        return got == exact
    return abs(got - exact) <= TOLERANCE * abs(exact) + UNDERFLOW


def is_smooth(op, arguments, position):
    """Whether the slopes just left and right agree, so that there is one right answer."""
    with mp.workprec(1400):
        x = mp.mpf(arguments[position])
        sides = [x + side * mp.ldexp(min(abs(x), 1) or 1, -70) / mp.pi for side in (-1, 0, 1)]
    before, after = arguments[:position], arguments[position + 1 :]
    left, middle, right = (
        exact_derivative(op.facts.exact, [*before, side, *after], position) for side in sides
    )
    return close(left, middle) and close(right, middle)


def mpmath_disputes(op, points=POINTS):
    rng = random.Random(op.name)
    for _ in range(points):
        call = draw_call(op, rng)
        point = {name: harsh_value(meta, call, rng) for name, meta in call.metas.items()}
        arguments = in_order(op, call, point)
        value = evaluate(op.reference, op, call, point)
        exact = exact_value(op.facts.exact, arguments)
        if not close(value, exact):
            yield f"{op.name}{tuple(arguments)} = {value}, not {float(exact)}"
        for name, slope in slopes(op, call, point).items():
            if not math.isfinite(value) or (math.isinf(slope) and mp.isfinite(exact)):
                continue
            position = op.parameters.index(name)
            true = exact_derivative(op.facts.exact, arguments, position)
            if not close(slope, true) and mp.isfinite(true) and is_smooth(op, arguments, position):
                yield f"d/d{name} {op.name}{tuple(arguments)} = {slope}, not {float(true)}"


@each_op
def test_value_and_derivatives_agree_with_mpmath(op):
    assert list(mpmath_disputes(op)) == []


def test_an_unstable_reference_or_derivative_is_disputed():
    def expm1(input):
        return np.exp(input) - 1

    assert any(mpmath_disputes(dataclasses.replace(OPS["expm1"], reference=expm1)))
    cancelling = dataclasses.replace(OPS["tanh"].facts, derivative=lambda x: 1 - np.tanh(x) ** 2)
    assert any(mpmath_disputes(dataclasses.replace(OPS["tanh"], facts=cancelling)))


def torch_kernel(op):
    homes = (torch.nn.functional, torch, torch.special)
    return op.facts.composition or next(getattr(h, op.name) for h in homes if hasattr(h, op.name))


def call_torch(op, call, tensors):
    given = call.arguments | tensors
    required = [given[name] for name in op.parameters if name not in op.defaults]
    return torch_kernel(op)(*required, **{k: v for k, v in given.items() if k in op.defaults})


def mild_values(meta, generator):
    if meta.dtype not in FORMATS:
        return generator.integers(0, 2 if meta.dtype == "bool" else 9, meta.shape).astype(
            meta.dtype
        )
    low, high = meta.domain or meta.within or (-4, 4)
    return np.asarray(generator.uniform(max(low, -4), min(high, 4), meta.shape))


@each_op
@pytest.mark.filterwarnings("ignore:An output with one or more")  # from inside torch's ldexp
def test_conventions_and_keywords_are_those_of_torch(op):
    rng, generator = random.Random(op.name), np.random.default_rng(0)
    for _ in range(12):
        call = draw_call(op, rng, frozenset({"scalar"}))
        point = {name: mild_values(meta, generator) for name, meta in call.metas.items()}
        tensors = {
            name: float(point[name]) if meta.as_scalar else torch.tensor(point[name])
            for name, meta in call.metas.items()
        }
        got = call_torch(op, call, tensors)
        expected = evaluate(op.reference, op, call, point)
        assert got.dtype == getattr(torch, op.facts.returns or "float64")
        assert got.shape == np.shape(expected)
        # Loose, since some of torch's float64 kernels have only float32's digits.
        fmt = FORMATS[op.facts.returns or "float32"]
        tolerance = max(1e-5, 2 * fmt.unit_roundoff)
        np.testing.assert_allclose(got.double(), expected, tolerance, tolerance)


@each_op
def test_derivatives_are_declared_where_torch_has_them_and_agree(op):
    rng, generator = random.Random(op.name), np.random.default_rng(0)
    for _ in range(6):
        call = draw_call(op, rng)
        metas = {name: dataclasses.replace(meta, shape=(20,)) for name, meta in call.metas.items()}
        point = {name: mild_values(meta, generator) for name, meta in metas.items()}
        tensors = {
            name: torch.tensor(point[name], requires_grad=meta.grad and meta.dtype in FORMATS)
            for name, meta in metas.items()
        }
        got = call_torch(op, call, tensors)
        assert got.requires_grad == (op.facts.derivative is not None)
        if not got.requires_grad:
            continue
        got.backward(torch.ones_like(got))
        declared, finite = slopes(op, call, point), got.isfinite().numpy()
        assert set(declared) == {name for name in tensors if tensors[name].requires_grad}
        for name, slope in declared.items():
            np.testing.assert_allclose(tensors[name].grad[finite], slope[finite], 1e-5, 1e-5)


@each_op
def test_every_declared_function_takes_any_values(op):
    rng = random.Random(op.name)
    specials = np.array([0.0, -0.0, 1, -1, 0.5, 5e-324, 1e308, -1e308, np.inf, -np.inf, np.nan])
    call = draw_call(op, rng)
    point = {
        name: np.array(rng.choices(specials if meta.dtype in FORMATS else (0, 1), k=99), meta.dtype)
        for name, meta in call.metas.items()
    }
    for reference in (op.reference, *op.facts.also):
        result = evaluate(reference, op, call, point)
        assert (result.dtype, result.shape) == (np.float64, (99,))
    for slope in slopes(op, call, point).values():
        assert (slope.dtype, slope.shape) == (np.float64, (99,))
    for scale in filter(callable, (op.facts.cancels, op.facts.grad_cancels)):
        sizes = evaluate(scale, op, call, point)
        assert all(np.shape(s) in ((), (99,)) for s in (sizes if type(sizes) is tuple else [sizes]))


@each_op
def test_nan_and_infinity_give_what_torch_gives(op):
    call = draw_call(op, random.Random(op.name))
    axes = [
        (0, 1) if meta.within or meta.dtype not in FORMATS else (0, 1, -1, np.inf, -np.inf, np.nan)
        for meta in call.metas.values()
    ]
    grid = zip(call.metas.items(), np.meshgrid(*axes), strict=True)
    point = {name: values.astype(meta.dtype) for (name, meta), values in grid}
    got = (
        call_torch(op, call, {name: torch.tensor(v) for name, v in point.items()}).double().numpy()
    )
    fmt = FORMATS[op.facts.returns or "float64"]
    answers = [round_to(evaluate(f, op, call, point), fmt) for f in (op.reference, *op.facts.also)]
    agree = np.any([np.isclose(got, answer, equal_nan=True) for answer in answers], 0)
    # At an infinity, one side may give the limit and the other the NaN of an indeterminate form.
    infinite = np.any([np.isinf(values) for values in point.values()], 0)
    assert (agree | (infinite & (np.isnan(got) | np.isnan(answers[0])))).all()


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.facts.composition])
def test_a_composition_has_the_signature_of_its_reference(name):
    parameters = inspect.signature(OPS[name].facts.composition).parameters.values()
    assert tuple(p.name for p in parameters) == OPS[name].parameters
    assert {p.name: p.default for p in parameters if p.default is not p.empty} == OPS[name].defaults


def test_exact_values_survive_cancellation_and_stay_bounded():
    assert float(exact_value(lambda x: 1 + mp.erf(x), [-26.0])) == pytest.approx(
        math.erfc(26), rel=1e-14, abs=0
    )
    assert exact_value(mp.exp, [1e300]) == mp.inf
    assert exact_value(mp.exp, [-1e300]) == 0
    assert mp.isnan(exact_value(mp.sqrt, [-1.0]))
