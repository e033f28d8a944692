import pytest

from fuzzer.kernels.backends import table_of
from tests.backends.mild import assert_computes_its_op, judged_in_a_campaign, verdict_on
from tests.cli.commands import require_library
from tests.oracle.cases import make_case

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed():
    require_library("onnxruntime")


def test_each_entry_computes_its_op(subtests):
    for op in table_of("onnxruntime"):
        with subtests.test(op):
            assert_computes_its_op("onnxruntime", op, "forward", passes=4)


@pytest.mark.parametrize(
    "case",
    [
        make_case("hardsigmoid", input=[-2.0, 1.0]),
        make_case("clamp", input=[float("inf"), -3.0], min=-1.0, max=None),
        make_case("avg_pool1d", input=[[1.0, 2, 3, 4]], kernel_size=2, padding=1),
    ],
    ids=["slope", "no upper bound", "stride and counted padding"],
)
def test_its_own_defaults_are_no_findings(case):
    assert verdict_on("onnxruntime", case).status == "passed"


def test_an_attribute_that_float32_cannot_hold_is_declined_in_float64():
    case = make_case("leaky_relu", "float64", input=[-1.0], negative_slope=0.1)
    verdict = verdict_on("onnxruntime", case)
    assert (verdict.status, "float32" in verdict.message) == ("unsupported", True)


def test_a_short_campaign(tmp_path):
    ops = ["neg", "add", "mm"]
    judged = judged_in_a_campaign("onnxruntime", ops, 600, tmp_path)
    assert judged == {(op, "forward") for op in ops}
