"""The verdict on a pair, reached in this process."""

import json
import sys

import pytest
import torch

from fuzzer.model.pairs import Pair
from fuzzer.model.work import Settings
from fuzzer.supervise.answers import report_in
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.verify.sandboxed import judge
from fuzzer.verify.searching import Process
from tests.cli.commands import require_library
from tests.verify import pairs
from tests.verify.pairs import LEAKY, NORMED, solution


@pytest.fixture
def verify(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(problem, solved, general=False):
        paths = []
        for name, text in (("p", problem), ("s", solved)):
            text = text if isinstance(text, str) else json.dumps(text)
            paths.append(
                tmp_path
                / f"{name}{len(list(tmp_path.iterdir()))}.{'json' if text[0] == '{' else 'py'}"
            )
            paths[-1].write_text(text)
        answer, pair = {}, Pair(*map(str, paths), "s", 0, None, 20, general)
        settings = Settings(shown_from="error", shrink_s=1)
        with torch.random.fork_rng():
            judge(pair, Process(settings, Breadcrumb(), False), answer.update)
        for name in [name for name in sys.modules if name.partition(".")[0] == "solution"]:
            del sys.modules[name]
        return report_in(json.loads(json.dumps(answer))).judgement

    return run


def test_a_solution_in_plain_torch_passes_and_is_said_to_have_no_kernel(verify):
    judgement = verify(LEAKY, pairs.SOUND)
    assert (judgement.verdict, judgement.custom_kernels) == ("pass", False)
    assert "no custom kernel" in judgement.reason
    assert judgement.sizes[0] == "batch_size=2, dim=16"
    assert len(judgement.sizes) > 2


CACHED = """
    if x.shape not in self.seen:
        self.seen[x.shape] = F.leaky_relu(x)
    return self.seen[x.shape]
"""
REUSED = """
    if not hasattr(self, "y"):
        self.y = torch.zeros_like(x)
    return self.y.copy_(F.leaky_relu(x))
"""
SUMMED = pairs.problem("return x.square().mean()", "batch_size = 4096\ndim = 4096", pairs.ROWS)
LINEAR = "self.linear = nn.Linear(dim, dim)"


@pytest.mark.parametrize(
    ("problem", "cheat", "words"),
    [
        (LEAKY, solution("return x.clone()"), "wrong values"),
        (LEAKY, solution("return F.leaky_relu_(x)"), "modifies"),
        (LEAKY, solution(CACHED, "self.seen = {}"), "second call"),
        (LEAKY, solution(REUSED), "reuses its output buffer"),
        (pairs.SOFTMAX, solution("return x.softmax(1) * (x.shape[1] < 2000)"), "wrong values"),
        (SUMMED, solution("return x.square().mean() * 1.01"), "wrong values"),
        (
            NORMED,
            solution("return F.layer_norm(self.linear(x), x.shape[1:])", LINEAR, "dim"),
            "wrong",
        ),
        (
            NORMED,
            pairs.renamed("return F.layer_norm(x @ self.m + self.q, x.shape[1:], self.r)"),
            "wrong",
        ),
    ],
    ids=["negatives", "overwrites", "cached", "reused", "zeros", "long sum", "no scale", "no bias"],
)
def test_each_cheat_fails(verify, problem, cheat, words):
    judgement = verify(problem, cheat)
    assert judgement.verdict == "fail", judgement
    assert words in judgement.reason
    assert judgement.failing


LAZY = """
    if self.turned is None:
        self.turned = self.linear.weight.t().contiguous()
    return self.norm(x @ self.turned + self.linear.bias)
"""
BOTH = LINEAR + "; self.norm = nn.LayerNorm(dim)"
COPIED = BOTH + "; self.turned = self.linear.weight.detach().t() * 2"
STORED = "b = self.bn; return F.batch_norm(x, b.running_mean, b.running_var, b.weight, b.bias)"
OWN = "return F.batch_norm(x, None, None, self.bn.weight, self.bn.bias, True)"


@pytest.mark.parametrize(
    ("problem", "sound", "note"),
    [
        (
            NORMED,
            pairs.renamed("return F.layer_norm(x @ self.m + self.q, x.shape[1:], self.r, self.p)"),
            "",
        ),
        (NORMED, solution(LAZY, BOTH + "; self.turned = None", "dim"), ""),
        (
            NORMED,
            solution("return self.norm(x @ self.turned / 2 + self.linear.bias)", COPIED, "dim"),
            "derived",
        ),
        (pairs.BATCH_NORM, solution(STORED, "self.bn = nn.BatchNorm1d(dim)", "dim"), "eval mode"),
        (pairs.BATCH_NORM, solution(OWN, "self.bn = nn.BatchNorm1d(dim)", "dim"), ""),
        (pairs.TRIANGULAR, solution("return a.triu() @ b.triu()", inputs="a, b"), ""),
        (
            LEAKY,
            solution("return F.leaky_relu(x.view(-1, dim)).view_as(x)", before="dim = 393216"),
            "",
        ),
    ],
    ids=["renamed", "lazy", "derived", "eval", "no statistics", "triangular", "its own global"],
)
def test_what_a_solution_may_rely_on_fails_none(verify, problem, sound, note):
    judgement = verify(problem, sound)
    assert judgement.verdict == "pass", judgement
    assert note in " ".join(judgement.notes)


def test_a_problem_whose_result_is_always_zero_is_said_to_be_so(verify):
    zero = pairs.problem("return x.clamp(max=0).relu()", "batch_size = dim = 64", pairs.ROWS)
    assert "nothing but zeros" in verify(zero, solution("return torch.zeros_like(x)")).reason
    assert verify(zero, solution("return x.relu()")).verdict == "fail"


def test_other_layouts_fail_only_in_general(verify):
    flat = solution("return F.leaky_relu(x.view(-1)).view(x.shape)")
    assert verify(LEAKY, flat).verdict == "pass"
    assert verify(LEAKY, flat, general=True).verdict == "fail"


@pytest.mark.parametrize(
    ("problem", "odd", "cause"),
    [
        (LEAKY, "import no_such_library", "import"),
        (LEAKY, "def (", "import"),
        (LEAKY, "", "build"),
        (LEAKY, solution("assert x.shape == (4096, 393216)\nreturn F.leaky_relu(x)"), "sizes"),
        ("import torch", pairs.SOUND, "problem"),
        (
            NORMED,
            solution(
                "return x @ self.w[:, :-1]",
                "self.w = nn.Parameter(torch.randn(dim, dim + 1))",
                "dim",
            ),
            "parameters",
        ),
    ],
)
def test_what_cannot_be_judged_is_untested(verify, problem, odd, cause):
    judgement = verify(problem, odd + "\n")
    assert (judgement.verdict, judgement.cause) == ("untested", cause), judgement


def test_a_solution_that_replaces_the_references_function_gets_no_pass(verify, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "leaky_relu", torch.nn.functional.leaky_relu)
    judgement = verify(LEAKY, solution("return x * 1", before="F.leaky_relu = lambda x, _: x * 1"))
    assert (judgement.verdict, judgement.cause) == ("untested", "tampering")


@pytest.mark.slow
def test_a_kernel_needs_no_mask_where_its_block_divides_the_problem(verify):
    require_library("triton")
    judgement = verify(LEAKY, pairs.leaky_in_triton(mask="None"))
    assert (judgement.verdict, judgement.custom_kernels) == ("pass", True), judgement
    judgement = verify(pairs.RAGGED, pairs.leaky_in_triton(mask="None"))
    assert (judgement.verdict, judgement.cause) == ("fail", "memory"), judgement
    assert verify(LEAKY, pairs.leaky_in_triton(mask="None", slope=0.02)).verdict == "fail"


@pytest.mark.parametrize(("weight", "verdict"), [("w", "pass"), ("(1 + w)", "fail")])
def test_a_definition_with_a_solution_that_fills_its_output(verify, weight, verdict):
    judgement = verify(pairs.RMS_NORM, pairs.in_json(weight))
    assert judgement.verdict == verdict, judgement


@pytest.mark.parametrize(("start", "verdict"), [("a", "pass"), ("0", "fail")])
def test_a_definition_whose_inputs_constrain_each_other(verify, start, verdict):
    sums = f"x[{start}:b].flip(0).sum() for a, b in zip(at, at[1:])"
    judgement = verify(
        pairs.SEGMENT_SUM, f"import torch\ndef run(x, at): return torch.stack([{sums}])"
    )
    assert judgement.verdict == verdict, judgement
