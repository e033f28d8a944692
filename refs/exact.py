"""A pointwise op's value and derivative at one point, from its mpmath formula."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath as mp

from fuzzer.refs.ops import Function

# A textbook formula can cancel over float64's whole range: 1 + erf(-26) is 1e-296, and a
# difference quotient of it loses as much again.
_PRECISIONS = (192, 288, 640, 960, 2400, 4800)

# Far outside every format. An mpmath exponent is unbounded, and exp(1e300) must never reach code
# that would turn it into an integer or a fraction.
_WIDEST_EXPONENT = 4096


def exact_value(formula: Function, arguments: Sequence[Any]) -> mp.mpf:
    """Good to 80 bits. NaN outside the real domain."""
    return _converged(lambda: formula(*map(_lift, arguments)))


def exact_derivative(formula: Function, arguments: Sequence[Any], position: int) -> mp.mpf:
    """A central difference with respect to one argument, good to 80 bits where it is smooth."""

    def quotient() -> Any:
        point = list(map(_lift, arguments))
        x = point[position]
        # The step shrinks as the precision grows, so agreement also bounds the truncation error.
        step = mp.ldexp(min(abs(x), 1) or mp.ldexp(1, -200), -mp.mp.prec // 3 - 26)
        before, after = point[:position], point[position + 1 :]
        right, left = (formula(*before, mp.fadd(x, h, exact=True), *after) for h in (step, -step))
        return (right - left) / (2 * step)

    return _converged(quotient)


def _lift(value: Any) -> Any:
    return mp.mpf(value) if isinstance(value, float) else value


def _converged(evaluate: Callable[[], Any]) -> mp.mpf:
    """Raises the precision until two results agree. Zero and infinity may be cancellation."""
    previous = mp.mpf(math.nan)
    for bits in _PRECISIONS:
        with mp.workprec(bits):
            try:
                value = mp.mpmathify(evaluate())
            except (ValueError, ZeroDivisionError, OverflowError, mp.libmp.NoConvergence):
                return mp.mpf(math.nan)
            if mp.im(value) != 0:
                return mp.mpf(math.nan)
            value = mp.re(value)
            if mp.isnan(value):
                return value
            if mp.isnormal(value) and abs(value - previous) <= mp.ldexp(abs(value), -80):
                return _bounded(value)
        previous = value
    return _bounded(previous)


def _bounded(value: mp.mpf) -> mp.mpf:
    if mp.mag(value) > _WIDEST_EXPONENT:
        return value * mp.inf
    return value if mp.mag(value) > -_WIDEST_EXPONENT else mp.mpf(0)
