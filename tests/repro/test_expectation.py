import math

import pytest

from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.expectation import expectation
from fuzzer.repro.lists import Lists
from tests.store.made import failure


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("has_ties", [False, True])
def test_infinities_of_both_signs_beside_a_wrong_value_bring_no_warning(has_ties):
    verdict, excerpt = failure().verdict, Excerpt("torch")
    verdict.mismatch.expected[1:] = math.inf, -math.inf
    text = expectation(verdict, "y", excerpt, Lists(excerpt, None), has_ties)
    assert "at=[0], expected=[1.0]" in text
