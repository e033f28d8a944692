"""Mean, variance and standardization, shared by the reductions and the norms."""

from torch import Tensor

from fuzzer.refs.annotations import blurred, blurred_by, wide


def moments(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `dims`, which are kept."""
    with wide():
        mean = x.mean(dims, keepdim=True)
        # The gradient through this mean is zero. Kernels leave it out, so its error stays in.
        variance = (x - mean.detach()).square().mean(dims, keepdim=True)
        # Welford's method subtracts a running mean that drifts by sqrt(n) roundings. Unlike the
        # error of a final mean, that reaches the variance at first order. One pass over x*x is
        # still far outside this: its error grows with the square of mean over deviation.
        count = x.numel() // max(mean.numel(), 1)
        variance = blurred(variance, (variance * count).sqrt() * mean.abs(), is_variance=True)
        # Where partial means are merged, that of a short part may be as large as any element.
        merged = blurred_by(mean, lambda: x.detach().abs().amax(dims, True) if count else mean)
        return merged, variance


def inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    # The gradient of rsqrt cubes its result, which underflows long before a variance overflows.
    with wide():
        return (variance + eps).sqrt().reciprocal()


def standardize(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def standardize_folded(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The same as `a*x + b`, which cancels, forward and backward, when the mean is large."""
    with wide():
        a = rstd if weight is None else rstd * weight
        b = -mean * a if bias is None else bias - mean * a
        return a * x + b
