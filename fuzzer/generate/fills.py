"""Ways of filling a float tensor. Each is there for a kind of bug."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuzzer.refs.encoding import bits_dtype, decode
from fuzzer.refs.formats import FLOAT16, FLOAT32, Format
from fuzzer.refs.rounding import Array, round_to, spacing


@dataclass(frozen=True)
class Request:
    rng: np.random.Generator
    size: int
    fmt: Format
    marks: tuple[float, ...]

    def normal(self) -> Array:
        return self.rng.standard_normal(self.size)

    def sign(self) -> int:
        return 1 if self.rng.random() < 0.5 else -1

    def signs(self) -> Array:
        return np.sign(self.normal())

    def power(self, low: float, high: float) -> float:
        return float(2 ** (low + (high - low) * self.rng.random()))

    def scale(self) -> float:
        """Mostly what models see, at times anything ordinary that the format holds."""
        reach = 7 if self.rng.random() < 0.6 else min(28, math.log2(self.fmt.largest) - 2)
        return self.power(-reach, reach)

    def among(self, options: Array) -> Array:
        return options[self.rng.integers(len(options), size=self.size)]


Fill = Callable[[Request], Array]


def gaussian(r: Request) -> Array:
    return r.normal()


def scaled(r: Request) -> Array:
    return r.normal() * r.scale()


def one_signed(r: Request) -> Array:
    """Sums grow, and a padding zero beats every element."""
    return np.abs(r.normal()) * (r.sign() * (1 if r.rng.random() < 0.5 else r.scale()))


def constant(r: Request) -> Array:
    """No variance, all ties, and rounding errors that all point one way."""
    return np.full(r.size, (1.0, 1.0, 0.0, r.sign() * r.scale())[r.rng.integers(4)])


def large_mean(r: Request) -> Array:
    """Cancellation, with a spread that the format can still resolve."""
    spread = 1 if r.rng.random() < 0.5 else r.power(-8, 4)
    return (r.normal() + r.sign() * r.power(2, min(r.fmt.precision - 2, 27))) * spread


def uniform(r: Request) -> Array:
    """Evenly across the range where activations bend and exponentials give out."""
    return (2 * r.rng.random(r.size) - 1) * r.power(0, 7)


def log_uniform(r: Request) -> Array:
    reach = min(30, math.log2(r.fmt.largest)) * r.rng.random() ** 0.5
    return np.asarray(r.signs() * np.exp2((2 * r.rng.random(r.size) - 1) * reach))


def ternary(r: Request) -> Array:
    """Sums of these are exact in any order, so one lost term shows in a million."""
    return r.rng.integers(-1, 2, r.size).astype(np.float64)


def ties(r: Request) -> Array:
    """Integers or halves: repeated maxima, and halfway cases for rounding."""
    return np.rint(r.normal() * r.power(0, 4)) / (1 + r.rng.integers(2))


def sparse(r: Request) -> Array:
    """A few spikes, the ends among them, where blocks are cut short."""
    values = np.zeros(r.size) if r.rng.random() < 0.5 else r.normal()
    spikes = [0, r.size - 1, *r.rng.integers(r.size, size=2)][r.rng.integers(3) :]
    values[spikes] = r.rng.standard_normal(len(spikes)) * r.power(0, 10)
    return values


def near_one(r: Request) -> Array:
    """A long product of these stays in range."""
    return 1 + r.normal() * (r.power(-3, 1) / math.sqrt(r.size))


def ramp(r: Request) -> Array:
    """Sorted: a running maximum changes at every step."""
    return np.asarray(np.sort(r.normal())[:: r.sign()] * r.power(-1, 5))


def near_marks(r: Request) -> Array:
    """The op's thresholds and the format's: exactly, one or two steps away, or within 1%."""
    limits = [(math.log(f.largest), math.sqrt(f.largest)) for f in (r.fmt, FLOAT32, FLOAT16)]
    general = (0, 1, 0.5, *(x for pair in limits for x in pair), math.log(r.fmt.smallest_normal))
    marks = np.array(r.marks if r.marks and r.rng.random() < 0.6 else general)
    points = round_to(r.among(marks) * r.signs(), r.fmt)
    if r.rng.random() < 0.4:
        return points * (1 + 0.01 * r.normal())
    return np.asarray(
        points + spacing(points, r.fmt) * r.among(np.array([0, 0, 0, -1, 1, -0.5, 2]))
    )


def raw_bits(r: Request) -> Array:
    return decode(
        np.frombuffer(r.rng.bytes(r.size * r.fmt.bits // 8), bits_dtype(r.fmt.name)), r.fmt.name
    )


def extreme(r: Request) -> Array:
    """Where squares, or the values themselves, overflow or underflow."""
    end = r.fmt.largest / 4 if r.rng.random() < 0.5 else r.fmt.smallest_subnormal * 8
    return r.normal() * float(end ** (1 if r.rng.random() < 0.3 else 0.4 + 0.6 * r.rng.random()))


def specials(r: Request) -> Array:
    """One or two special values, in a few places or in many, among plain ones."""
    fmt = r.fmt
    every = [np.nan, np.nan, np.inf, -np.inf, -0.0, fmt.largest, -fmt.largest]
    chosen = r.rng.choice([*every, fmt.smallest_normal, fmt.smallest_subnormal], 2)
    values = r.normal()
    places = r.rng.integers(r.size, size=1 if r.rng.random() < 0.5 else 1 + r.size // 3)
    values[places] = r.rng.choice(chosen, len(places))
    return values


ORDINARY_FILLS: tuple[Fill, ...] = (
    *(gaussian,) * 5,
    *(scaled, one_signed, constant, large_mean, near_marks) * 2,
    *(uniform, log_uniform, ternary, ties, sparse, ramp, near_one),
)
WILD_FILLS: tuple[Fill, ...] = (
    raw_bits,
    extreme,
    extreme,
    specials,
    specials,
    near_marks,
    gaussian,
)


def masked(values: Array, rng: np.random.Generator) -> Array:
    """Puts -inf in a leading or trailing run along one axis, or at random."""
    if not values.ndim or rng.random() < 0.25:
        return np.where(rng.random(values.shape) < 0.4, -np.inf, values)
    axis = values.ndim - 1 if rng.random() < 0.5 else int(rng.integers(values.ndim))
    length = values.shape[axis]
    run = length - 1 if rng.random() < 0.3 else int(rng.integers(length + 1))
    result = values.copy()
    np.moveaxis(result, axis, 0)[:: 1 if rng.random() < 0.7 else -1][:run] = -np.inf
    return result
