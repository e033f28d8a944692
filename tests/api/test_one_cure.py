"""One finding is one cure: accepting a bug excuses no other, and a title says what is so."""

import json
import re
from functools import partial

import pytest
import torch

from ulpfuzz import check, op, tensor

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def report_on(*arguments, **options):
    """The text of the failure, or none."""
    try:
        check(*arguments, **{"seed": 0, "cases": 300, "direction": "forward"} | options)
    except AssertionError as error:
        return str(error)
    return ""


def errors_in(text):
    return dict(re.findall(r"^ERROR (\w{10})  (.*)$", text, re.MULTILINE))


# When each bug shows, and what its title must say.
BUGS = {
    "ragged": (lambda x, y, alpha: x.shape[-1] % 4 != 0, "not a multiple of 4"),
    "long": (lambda x, y, alpha: x.shape[-1] > 64, "shape[-1] > 64"),
    "layout": (lambda x, y, alpha: not x.is_contiguous(), "input is contiguous"),
    "other layout": (lambda x, y, alpha: not y.is_contiguous(), "other is contiguous"),
    "argument": (lambda x, y, alpha: alpha != 1, "alpha="),
    "values": (lambda x, y, alpha: bool((x.abs() > 100).any()), "values are near 1"),
    "bfloat16": (lambda x, y, alpha: x.dtype == torch.bfloat16, "input = bfloat16"),
    "float32": (lambda x, y, alpha: x.dtype == torch.float32, "input = float32"),
}
LIMITS = {"rank": 2, "broadcast": False, "empty": False, "sizes": (1, 130)}


def planted(*names):
    """An `add` with those bugs. It is the same function to `check`, whichever they are."""
    active = list(names)

    def add(x, y, alpha=1):
        right = x.double() + alpha * y.double()
        shifts = (4 + 3 * i for i, n in enumerate(BUGS) if n in active and BUGS[n][0](x, y, alpha))
        return (right + sum(shifts) * (1 + right.abs().nan_to_num(0, 0))).to(x.dtype)

    return add


@pytest.mark.parametrize(
    ("accepted", "other"),
    [
        ("ragged", "long"),
        ("long", "ragged"),
        ("ragged", "layout"),
        ("layout", "other layout"),
        ("argument", "values"),
        ("values", "ragged"),
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
    ],
)
def test_accepting_one_bug_leaves_the_other_failing(cli, tmp_path, accepted, other):
    both = report_on(planted(accepted, other), "add", **LIMITS)
    (folder,) = (path for path in (tmp_path / ".ulpfuzz").iterdir() if path.is_dir())
    shown = {id_: cli("show", folder, id_).stdout for id_ in errors_in(both)}
    chosen = [id_ for id_, text in shown.items() if BUGS[accepted][1] in text]
    assert chosen and len(chosen) < len(shown), both
    for id_ in chosen:
        assert cli("accept", folder, id_, "--reason", "tracked").status == 0
    again = report_on(planted(accepted, other), "add", **LIMITS, seed=1, out=None)
    assert BUGS[other][1] in again
    assert not errors_in(again).keys() & chosen
    assert not report_on(planted(accepted), "add", **LIMITS, seed=2, out=None)


NORM = """
import torch

def layer_norm(x, normalized_shape, eps=1e-5):
    width = x.shape[-1]
    block = 1 << (width - 1).bit_length() if PADS else width
    mean = x.sum(-1, keepdim=True) / width if x.dtype == torch.half else x.float().mean(-1, True)
    centred = torch.nn.functional.pad(x.float(), (0, block - width)) - mean
    variance = centred.square().sum(-1, keepdim=True) / width
    return (centred[..., :width] * (variance + eps).rsqrt()).to(x.dtype)
"""
RUN = ("run", "--kernel", "layer_norm=norm.py:kernel", "--no-ray", "--workers", 1, "--seed", 0)
RUN += ("--direction", "forward", "--cases", 60)


def write_norm(tmp_path, pads):
    last = "from ulpfuzz import kernel\nkernel = kernel('layer_norm', rank={'normalized_shape': 1})"
    (tmp_path / "norm.py").write_text(f"PADS = {pads}\n{NORM}\n{last}(layer_norm)\n")


@pytest.mark.parametrize("version", [1, 2])
def test_a_float16_overflow_that_is_accepted_excuses_no_float32_bug(cli, tmp_path, version):
    write_norm(tmp_path, pads=False)
    assert cli(*RUN, "--dtypes", "fp32,fp16", "--out", "first").status == 1
    for finding in json.loads(cli("triage", "first", "--json", "--severity", "error").stdout):
        cli("accept", "first", finding["finding"], "--reason", "float16 is going away")
    known = tmp_path / "ulpfuzz-known.toml"
    if version == 1:
        known.write_text(re.sub(r"(?m)^(needs|symptom|passes_in) = .*\n", "", known.read_text()))
    write_norm(tmp_path, pads=True)
    result = cli(*RUN, "--dtypes", "fp32", "--known", known, "--junit", "junit.xml")
    assert result.status == 1
    assert "is not a power of two" in (tmp_path / "junit.xml").read_text().split("<failure")[1]


def test_functions_of_one_name_have_ids_and_entries_of_their_own(cli, tmp_path):
    def scaled_by(factor):
        return lambda x: x.relu() * factor

    def times(x, factor):
        return x.relu() * factor

    namesakes = [scaled_by(2), scaled_by(3), lambda x: x.relu() * 2, lambda x: x.relu() * 3]
    namesakes += [partial(times, factor=2), partial(times, factor=3)]
    options = {"cases": 10, "dtypes": "fp32", "values": (1, 2), "empty": False}
    ids = [next(iter(errors_in(report_on(each, "relu", **options)))) for each in namesakes]
    assert len(set(ids)) == len(ids)
    assert ids[0] in report_on(scaled_by(2), "relu", **options, seed=1, out=None)
    folders = (path for path in (tmp_path / ".ulpfuzz").iterdir() if path.is_dir())
    assert any(cli("accept", f, ids[0], "--reason", "tracked").status == 0 for f in folders)
    assert [bool(report_on(each, "relu", **options)) for each in namesakes[:3]] == [
        False,
        True,
        True,
    ]


def relu_wrong_if(is_wrong):
    return lambda x: x.relu() + 3 * is_wrong(x.shape[-1]) * (1 + x.abs())


@pytest.mark.parametrize(
    ("is_wrong", "limits", "condition"),
    [
        (lambda n: n.bit_count() > 1, {}, "input.numel() is not a power of two"),
        (lambda n: n % 8 != 0, {}, "input.numel() is not a multiple of 8"),
        (lambda n: n == 1, {}, "input.numel() is 1"),
        (lambda n: n.bit_count() > 1, {"multiple_of": 32}, "> 64 and not a power of two"),
        (lambda n: n > 64 and n % 64 != 0, {"multiple_of": 32}, "> 64 and not a multiple of 64"),
    ],
)
def test_a_title_names_the_lengths_that_fail(is_wrong, limits, condition):
    text = report_on(relu_wrong_if(is_wrong), "relu", rank=1, empty=False, cases=60, **limits)
    assert [condition in title for title in errors_in(text).values()] == [True], text


def test_a_failure_on_integers_names_their_dtype():
    @op(x=tensor("n", dtype="uint8", values=(0, 255)))
    def least(x):
        return x.amin()

    (title,) = errors_in(report_on(lambda x: x.amin() * 0, least, cases=20)).values()
    assert title.endswith("(uint8)")


def test_a_title_does_not_say_that_a_strided_tensor_is_given():
    def rms_norm(x, normalized_shape, weight=None, eps=1e-6):
        if weight is not None and not weight.is_contiguous():
            weight = weight + 1
        return torch.rms_norm(
            x.double(), normalized_shape, weight if weight is None else weight.double(), eps
        ).to(x.dtype)

    (title,) = errors_in(report_on(rms_norm, "rms_norm", cases=120)).values()
    assert "when weight" in title and "is given" not in title


def test_a_finding_has_its_severity_in_each_dtype():
    text = report_on(
        lambda x: (x.double().exp() * 1.002).to(x.dtype), "exp", values=(0, 1), cases=40
    )
    assert "(float32; accuracy in float16)" in text


def half_sum(x):
    total = x.new_zeros(())
    for part in x.flatten().split(max(x.numel() // 400, 1)):
        total = total + part.sum()
    return total


def squares(x, normalized_shape, eps=1e-5):
    return (x.float() * ((x * x).float().mean(-1, True) + eps).rsqrt()).to(x.dtype)


def one_pass(x):
    return ((x * x).mean() - x.mean() ** 2) * x.numel() / (x.numel() - 1)


def tf32_mm(a, b):
    a, b = ((t.contiguous().view(torch.int32) & -0x2000).view(torch.float32) for t in (a, b))
    return a @ b


def loses_a_term(a, b):
    return a[:, :256] @ b[:256]


@pytest.mark.parametrize(
    ("kernel", "name", "limits", "cause"),
    [
        (half_sum, "sum", {"dtypes": "bf16", "rank": 1, "sizes": (1, 600)}, "half-accumulator"),
        (squares, "rms_norm", {"rank": 1, "sizes": (1, 8), "values": (1, 999)}, "half-overflow"),
        (one_pass, "var", {"dtypes": "fp32", "rank": 1, "sizes": (2, 8)}, "unstable-formula"),
        (tf32_mm, "mm", {"dtypes": "fp32", "sizes": (1, 8)}, "tf32"),
        (loses_a_term, "mm", {"dtypes": "fp32", "sizes": {"k": (257, 260)}}, "logic"),
    ],
)
def test_the_class_of_a_cause_is_found_by_experiment(kernel, name, limits, cause):
    text = report_on(kernel, name, cases=60, **limits)
    assert re.findall(r"^  cause     ([\w-]+):", text, re.MULTILINE)[0] == cause, text
    assert ('precision="tf32"' in text) == (cause == "tf32")
