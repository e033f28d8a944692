"""For JAX's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

Function = Callable[..., Any]


def jitted(function: Function) -> Function:
    """Every argument that is no array is a constant of the compiled program."""

    def call(*args: Any, **kwargs: Any) -> Any:
        places = [i for i, value in enumerate(args) if not isinstance(value, jax.Array)]
        names = [name for name, value in kwargs.items() if not isinstance(value, jax.Array)]
        return jax.jit(function, static_argnums=places, static_argnames=names)(*args, **kwargs)

    return call


def gradients(forward: Function, inputs: Sequence[Any], heads: Sequence[Any]) -> Any:
    return jax.vjp(forward, *inputs)[1](list(heads))
