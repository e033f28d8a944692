"""The two quick counts of a sweep's errors, against the oracle's own measure."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from fuzzer.backends.eager import KERNELS
from fuzzer.generate.structure import Space
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.sweep import SWEPT_DTYPES, Domain
from fuzzer.model.work import Settings
from fuzzer.oracle.device_ulps import errors_on_device
from fuzzer.oracle.resident import NotResident, Resident
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import round_to, spacing, ulp_error
from fuzzer.sweep.chunk_runner import ChunkRunner, flat_draft
from fuzzer.sweep.grading import Grader
from fuzzer.sweep.histogram import COUNTED, histogram_on_device
from fuzzer.sweep.host_histogram import HostHistogram
from fuzzer.sweep.patterns import Patterns, count_operands, flat_structure

CPU = torch.device("cpu")


@np.errstate(all="ignore")
def pairs(fmt, spread, wild):
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(4000) * np.exp2(rng.uniform(-10, 5, 4000))
    got = round_to(expected + spread * spacing(expected, fmt) * rng.uniform(-1, 1, 4000), fmt)
    top, step = fmt.largest, float(spacing(np.array(fmt.largest), fmt))
    sizes = [
        0,
        fmt.smallest_subnormal / 3,
        fmt.smallest_normal,
        1,
        top,
        top + step / 4,
        top + step,
        1e300,
    ]
    specials = np.array([*sizes, np.inf, np.nan] * wild)
    specials = np.concatenate([specials, -specials])
    more_got, more_expected = (
        grid.ravel() for grid in np.meshgrid(round_to(specials, fmt), specials)
    )
    return np.append(got, more_got).astype(np.float32), np.append(expected, more_expected)


@pytest.mark.parametrize("dtype", SWEPT_DTYPES)
@pytest.mark.parametrize(("spread", "wild"), [(0, False), (0.4, False), (20, False), (3, True)])
@pytest.mark.parametrize("limit", [0.51, 4, 10])
def test_both_count_what_the_oracle_measures(dtype, spread, wild, limit):
    fmt = FORMATS[dtype]
    got, expected = pairs(fmt, spread, wild)
    exact = np.abs(ulp_error(got.astype(float), expected, fmt))
    # An infinity in place of the largest number is left to the oracle.
    cleared = exact[(exact <= limit) & (np.isfinite(got) | (exact == 0))]
    counts = np.bincount(np.searchsorted(COUNTED, cleared), minlength=len(COUNTED))
    host = HostHistogram(fmt, limit)
    for at in range(0, len(got), 1000):
        host.add(got[at : at + 1000], expected[at : at + 1000])
    errors = errors_on_device(torch.from_numpy(got), torch.from_numpy(expected), fmt)
    np.testing.assert_array_equal(errors.numpy(), host.errors(got, expected))
    for histogram in (host.histogram(), histogram_on_device(errors, limit)):
        assert histogram.counts.tolist() == counts.tolist()
        assert (histogram.max_ulp, histogram.suspects) == (cleared.max(), len(got) - len(cleared))


def test_a_numpy_reference_runs_on_a_tensor_or_says_that_it_cannot():
    x = torch.linspace(-9, 9, 50, dtype=torch.float64)
    for name in ("gelu", "softplus", "erfc", "hardswish"):
        reference = catalogue()[name].reference
        np.testing.assert_allclose(reference(Resident(x)).tensor, reference(x.numpy()), rtol=1e-12)
    with pytest.raises(NotResident, match="zeta"):
        catalogue()["zeta"].reference(Resident(x), Resident(x))


def screened(space, operands, on_device, start):
    domain = Domain("float32" if operands == 1 else "float16", operands)
    structure = flat_structure(space, domain.dtype, 4096)
    draft = flat_draft(structure, [np.ones(1)] * operands)
    grader = Grader(space.op, draft.case, space.kernel.contract, CPU)
    grader.stays_on_device = on_device
    chunk = Patterns(domain, structure, CPU, 4096).chunk(start)
    if not chunk.operands[0].numel():
        return []
    results = ChunkRunner(draft, grader.results, CPU).call(chunk.operands, lambda _: nullcontext())
    every = grader.screen(chunk.operands, results, dict.fromkeys(results, -1))
    return [
        (
            round(own.histogram.max_ulp, 3),
            sum(int((graded.grades == grade).sum()) for graded in own.graded for grade in (0, 1)),
        )
        for own in every.values()
    ]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_reference_on_the_device_gives_the_host_s_verdicts(direction):
    """Also where torch's float64 function differs from NumPy's, as its sign does at NaN."""
    compared = 0
    for name, op in ((name, kernel.op) for name, kernel in KERNELS.items()):
        space = Space(backend_kernel("torch", name), direction, Settings())
        if (direction == "forward" or getattr(op.facts, "derivative", None)) and (
            operands := count_operands(space)
        ):
            for start in (0x3F400000, 0xC1200000, 0x7F800000)[operands - 1 :]:
                host, device = (screened(space, operands, there, start) for there in (False, True))
                np.testing.assert_allclose(device, host, atol=0.002, err_msg=f"{name} {start:x}")
                compared += len(host)
    assert compared > 100
