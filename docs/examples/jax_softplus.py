"""A JAX function. Its gradient is taken with `jax.vjp`.

`buggy` has the right values. But the branch that `where` discards overflows, and its gradient is
zero times infinity.
"""

import jax
import jax.numpy as jnp

from ulpfuzz import kernel

# XLA compiles once for each shape, so there are few.
softplus = kernel("softplus", dtypes="float32", rank=1, sizes=[1, 100])


@softplus
@jax.jit
def buggy(x):
    return jnp.where(x > 20, x, jnp.log1p(jnp.exp(x)))


@softplus
@jax.jit
def fixed(x):
    return jnp.where(x > 20, x, jnp.log1p(jnp.exp(jnp.where(x > 20, 0, x))))
