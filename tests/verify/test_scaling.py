import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzer.verify.kernelbench import KernelBench
from fuzzer.verify.problem import cut
from fuzzer.verify.scaling import Scaling
from fuzzer.verify.source import literals_in
from tests.verify import pairs


@given(st.integers(1, 2**24), st.integers(1, 2**12))
@settings(derandomize=True, database=None)
def test_a_cut_length_has_all_the_factors_of_two_that_fit_and_no_more(length, most):
    short = cut(length, most)
    assert 0 < short <= min(length, most)
    for block in (2**k for k in range(13) if 2**k <= most):
        assert (short % block == 0) == (length % block == 0)


@pytest.fixture
def scaling(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def of(problem, literals=()):
        (tmp_path / "p.py").write_text(problem)
        return Scaling(KernelBench(tmp_path / "p.py"), literals)

    return of


def test_groups_keep_several_channels_and_a_filter_keeps_its_size(scaling):
    problem = pairs.problem(
        "return self.norm(self.conv(x))",
        "batch_size = 128\nchannels = 1024\ngroups = 32\ntaps = 5\nscale = 2",
        "torch.rand(batch_size, channels, 224)",
        "self.conv = nn.Conv1d(channels, channels, taps)\n"
        "self.norm = nn.GroupNorm(groups, channels)",
        "channels, groups, taps",
    )
    sizes = scaling(problem).smallest()
    assert sizes == {"batch_size": 2, "channels": 64, "groups": 16, "taps": 5, "<224>": 16}


def test_a_size_that_the_model_needs_stays_and_the_others_shrink(scaling):
    problem = pairs.problem(
        "return self.linear(x)",
        "rows = 4096\nwidth = 1000",
        "torch.rand(rows, width)",
        "self.linear = nn.Linear(1000, 2)",
    )
    assert scaling(problem).smallest() == {"rows": 16, "width": 1000}


def test_a_size_grows_to_a_multiple_of_what_the_solution_names(scaling):
    source = b"dim = 393216\nBLOCK = 1 << 9\nCUDA = 'void f() { int n = 3; }'\n"
    source += b"def get_inputs(): return 2048"
    literals = literals_in({"s.py": source}, ["dim"])
    assert literals == {512, 3}
    own = scaling(pairs.LEAKY, literals)
    assert not own.keeps_divisibility(sizes := own.smallest())
    assert own.aligned(sizes, 2**22)[-1] == {"batch_size": 512, "dim": 1536}
