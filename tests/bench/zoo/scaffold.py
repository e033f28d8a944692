"""What the zoo's kernels are built from.

`bug_OP__what` has one planted fault, `two_OP__what` has two, and `ok_OP__how` has none. The fuzzer
loads a zoo file by path with this folder importable, so this is a plain module, not a package's.
"""

import functools
import math

import torch

FORWARD = ("forward",)
BACKWARD = ("backward",)
BOTH = FORWARD + BACKWARD
HALVES = (torch.float16, torch.bfloat16)


def planted(kind, directions, *, threshold=None, severity="error", needs=()):
    """Tells the benchmark what to expect of a faulty kernel, and changes nothing else.

    `threshold` is the element count of the largest input in the smallest failing case, `severity`
    is the most that the fault deserves, and `needs` names the opt-in draws that it takes to show.
    """

    def mark(kernel):
        kernel.kind, kernel.directions, kernel.threshold = kind, directions, threshold
        kernel.severity, kernel.needs = severity, needs
        return kernel

    return mark


def packed(value, dtype=None):
    """A contiguous copy of a tensor, in `dtype` if it holds floats. Anything else is kept."""
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype if dtype and value.is_floating_point() else value.dtype
    return value.to(dtype, memory_format=torch.contiguous_format, copy=True)


def working(value):
    """A contiguous copy in the type that a kernel computes in: float32, or float64 for float64."""
    if not isinstance(value, torch.Tensor):
        return value
    return packed(value, torch.promote_types(value.dtype, torch.float32))


def double(value):
    return packed(value, torch.float64)


def _converted(convert, function, *args, **kwargs):
    dtype = next(a.dtype for a in args if isinstance(a, torch.Tensor) and a.is_floating_point())
    result = function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
    return packed(result, dtype)


def right(function, *args, **kwargs):
    """Calls `function` on contiguous float64 copies, and rounds to the first float's dtype."""
    return _converted(double, function, *args, **kwargs)


def in_float64(kernel):
    """Runs a kernel's body as `right` does, so that rounding adds no second fault."""
    return functools.wraps(kernel)(lambda *args, **kwargs: right(kernel, *args, **kwargs))


def in_working_precision(kernel):
    """Runs a kernel's body on `working` copies, and rounds its result to the inputs' dtype."""
    return functools.wraps(kernel)(lambda *a, **k: _converted(working, kernel, *a, **k))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, compute, backward, *inputs):
        ctx.gradients = backward
        return compute()

    @staticmethod
    def backward(ctx, grad):
        grads = ctx.gradients(grad)
        grads = grads if isinstance(grads, tuple) else (grads,)
        wanted = ctx.needs_input_grad[2:]
        return None, None, *(g if w else None for g, w in zip(grads, wanted, strict=True))


def with_backward(output, backward, *inputs):
    """`output`, with `backward(grad_output)` giving the gradient of each of `inputs`."""
    return _Attach.apply(output.detach, backward, *inputs)


def with_values(tensor, values):
    """`values`, differentiated as `tensor` is: a faulty forward kernel with a sound backward."""
    return with_backward(values.to(tensor.dtype), lambda grad: grad, tensor)


def with_gradient(tensor, change):
    """`tensor`, with `change` applied to the gradient that passes through it."""
    return with_backward(tensor, change, tensor)


def stored(tensor, dtype):
    """An activation after a trip through memory in `dtype`. What would overflow stays wide."""
    rounded = tensor.detach().to(dtype).to(tensor.dtype)
    return with_values(tensor, torch.where(rounded.isinf(), tensor.detach(), rounded))


def row_major(shape):
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def offsets(shape, strides):
    """How far each element lies from the first."""
    total = torch.zeros((), dtype=torch.int64)
    for length, stride in zip(shape, strides, strict=True):
        total = total.unsqueeze(-1) + stride * torch.arange(length)
    return total


def storage(x):
    """The whole buffer that `x` lies in."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def load(x, distances):
    """What lies at `distances` from the first element of `x`. It never leaves the buffer."""
    buffer = storage(x)
    positions = (distances + x.storage_offset()).clamp(0, max(len(buffer) - 1, 0))
    return buffer[positions.reshape(-1).to(x.device)].reshape(distances.shape)


def load_strided(x, strides):
    return load(x, offsets(x.shape, strides))


def load_flat(x):
    """`x` as a kernel that takes it for contiguous reads it."""
    return load_strided(x, row_major(x.shape))


def as_rows(x, dim, keepdim=False):
    """A matrix with one row for each result of reducing `dim`, and the shape of that result."""
    named = (dim,) if isinstance(dim, int) else dim or range(x.ndim)
    reduced = sorted(d % x.ndim for d in named) if x.ndim else []
    kept = [d for d in range(x.ndim) if d not in reduced]
    shape = [x.shape[d] if d in kept else 1 for d in range(x.ndim) if keepdim or d in kept]
    width = math.prod(x.shape[d] for d in reduced)
    return x.permute(kept + reduced).reshape(math.prod(shape), width), shape


def reduce_rows(function, x, dim, keepdim=False):
    """Reduces `dim` with a function from a matrix to one value a row."""
    rows, shape = as_rows(x, dim, keepdim)
    return function(rows).reshape(shape)


def map_rows(function, x, dim):
    """Applies a function from matrix to matrix along `dim`."""
    if x.numel() == 0:
        return x.clone()
    moved = torch.atleast_1d(x).movedim(dim, -1)
    result = function(moved.reshape(-1, moved.shape[-1]))
    return result.reshape(moved.shape).movedim(-1, dim).reshape(x.shape)


def blocks(rows, width):
    """The last axis cut into blocks of at most `width`, the last of them padded with zeros."""
    width = min(width, max(rows.shape[-1], 1))
    count = max(-(-rows.shape[-1] // width), 1)
    padding = rows.new_zeros(*rows.shape[:-1], count * width - rows.shape[-1])
    return torch.cat([rows, padding], -1).unflatten(-1, (count, width))


def tile(length, least, most_tiles=8):
    """A tile width that keeps a Python loop over `length` elements short."""
    return max(least, -(-length // most_tiles))


def trailing(normalized_shape):
    return tuple(range(-len(normalized_shape), 0))


def affine(y, weight, bias=None):
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def per_channel(vector, x):
    """A vector shaped to broadcast along axis 1 of `x`."""
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def in_groups(x, num_groups):
    return x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
