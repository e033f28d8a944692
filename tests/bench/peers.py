"""What people write in place of a fuzzer, timed. Each gives its cases and elements per second."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.ops import Composite


def hypothesis_test(examples=1500):
    sizes = []

    @settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(arrays(np.float32, array_shapes(min_dims=1, max_dims=2, max_side=64)))
    def test_tanh(values):
        x = torch.from_numpy(values)
        torch.testing.assert_close(torch.tanh(x), torch.tanh(x.double()).float(), equal_nan=True)
        sizes.append(values.size)

    started = time.perf_counter()
    test_tanh()
    took_s = time.perf_counter() - started
    return len(sizes) / took_s, sum(sizes) / took_s


def op_infos():
    """torch's own descriptions of the catalogue's composite ops, by our names for them."""
    from torch.testing._internal.common_methods_invocations import op_db

    composite = {name for name, op in catalogue().items() if isinstance(op.facts, Composite)}
    return {
        name: info
        for info in op_db
        if (name := info.name.removeprefix("nn.functional.").removeprefix("linalg.")) in composite
        and not info.variant_test_name
    }


def op_info_test(info, seconds, reseeds):
    """torch's tests seed every generator before each sample, which takes most of their time."""

    def widened(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.double() if is_float else value

    def once():
        for sample in info.sample_inputs("cpu", torch.float32, set_seed=reseeds):
            wide = sample.transform(widened)
            with suppress(AssertionError, RuntimeError):  # a mismatch has been checked too
                got, right = (info(s.input, *s.args, **s.kwargs) for s in (sample, wide))
                torch.testing.assert_close(
                    got, right, check_dtype=False, equal_nan=True, rtol=1.3e-6, atol=1e-5
                )
            yield sample.input.numel()

    def timed():
        next(once())
        sizes, started = [], time.perf_counter()
        while (took_s := time.perf_counter() - started) < seconds:
            sizes += once()
        return len(sizes) / took_s, sum(sizes) / took_s

    # `sample_inputs` looks up the source of every frame above it. A new thread has few, and none
    # of those that `python -m` leaves, which would slow it several times over.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
        return thread.submit(timed).result()


@np.errstate(all="ignore")
def bare_sweep(op, shards, chunk):
    """Inputs per second, of the kernel and the reference with no comparison."""
    kernel, reference = getattr(torch, op), catalogue()[op].reference
    offsets = torch.arange(chunk, dtype=torch.int32)
    starts = [start for shard in shards for start in range(shard << 24, (shard + 1) << 24, chunk)]
    started = time.perf_counter()
    for start in starts:
        x = (offsets + ((start ^ 2**31) - 2**31)).view(torch.float32)
        kernel(x)
        reference(x.double().numpy())
    return len(starts) * chunk / (time.perf_counter() - started)
