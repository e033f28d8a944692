from itertools import product

import pytest

from fuzzer.kernels.backends import table_of
from fuzzer.supervise.survey import has_gradient
from tests.backends.mild import assert_computes_its_op, judged_in_a_campaign, verdict_on
from tests.cli.commands import require_library
from tests.oracle.cases import gaussian, make_case

pytestmark = pytest.mark.slow

STEPS = ("sign", "ceil", "floor", "trunc", "round")  # a case whose answer is zero proves nothing


@pytest.fixture(autouse=True)
def installed():
    require_library("jax")


def test_each_entry_computes_its_op(subtests):
    for op, kernel in table_of("jax").items():
        for direction in ("forward", "backward")[: 1 + has_gradient(kernel.op)]:
            is_zero = direction == "backward" and op in STEPS
            with subtests.test(f"{op} {direction}"):
                assert_computes_its_op(
                    "jax", op, direction, 1, "inconclusive" if is_zero else "passed"
                )


@pytest.mark.parametrize(
    "case",
    [
        make_case("round", input=[0.5, 1.5, 2.5, -0.5]),
        make_case("gelu", input=[0.5, 1.0, 2.0]),
        make_case("var", input=gaussian(5)),
        make_case("exp", "float64", input=gaussian(5), grad_output=gaussian(5, seed=1)),
        make_case("neg", "bfloat16", input=gaussian(5)),
    ],
    ids=["ties", "gelu is exact", "var is unbiased", "float64", "bfloat16"],
)
def test_its_own_defaults_are_no_findings(case):
    assert verdict_on("jax", case).status == "passed"


def test_a_short_campaign(tmp_path):
    ops = ["neg", "abs"]
    judged = judged_in_a_campaign("jax", ops, 400, tmp_path)
    assert judged == set(product(ops, ("forward", "backward")))
