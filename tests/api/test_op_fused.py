"""The tolerances that come with a declaration pass another sound algorithm, and catch a bug."""

import pytest

from tests.api.drawn_ops import errors, has_gradient
from tests.api.fused_ops import ENTRIES


@pytest.mark.parametrize("name", ENTRIES)
def test_a_sound_kernel_passes(name):
    op, sound, _ = ENTRIES[name]
    for direction in ("forward", "backward")[: 1 + has_gradient(op)]:
        assert not [verdict for _, verdict in errors(op, sound, 30, direction)]


@pytest.mark.parametrize("name", ENTRIES)
def test_a_planted_bug_is_caught(name):
    entry = ENTRIES[name]
    _, verdict = next(errors(entry.op, entry.planted, 400))
    assert verdict.mismatch
