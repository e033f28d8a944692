"""Problems and solutions, as text: they must be files for Triton and for the sandbox."""

import json
from textwrap import dedent, indent

HEAD = "import os, time, torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
TRITON = "import triton\nimport triton.language as tl\n"


def module(name, forward, init="", arguments="", inputs="x", before=""):
    body = [indent(dedent(text).strip() or "pass", " " * 8) for text in (init, forward)]
    return (
        f"{HEAD}{dedent(before)}\nclass {name}(nn.Module):\n"
        f"    def __init__(self, {arguments}):\n        super().__init__()\n{body[0]}\n"
        f"    def forward(self, {inputs}):\n{body[1]}\n"
    )


def problem(forward, sizes, made, init="", arguments="", inputs="x"):
    return module("Model", forward, init, arguments, inputs) + (
        f"{sizes}\ndef get_inputs():\n    return [{made}]\n"
        f"def get_init_inputs():\n    return [{arguments}]\n"
    )


def solution(forward, init="", arguments="", inputs="x", before=""):
    return module("ModelNew", forward, init, arguments, inputs, before)


ROWS = "torch.rand(batch_size, dim)"
LEAKY = problem("return F.leaky_relu(x, 0.01)", "batch_size = 4096\ndim = 393216", ROWS)
RAGGED = problem("return F.leaky_relu(x, 0.01)", "batch_size = 3\ndim = 100003", ROWS)
SOFTMAX = problem("return x.softmax(1)", "batch_size = 4096\ndim = 393216", ROWS)
NORMED = problem(
    "return self.norm(self.linear(x))",
    "batch_size = 1024\ndim = 8192",
    ROWS,
    "self.linear, self.norm = nn.Linear(dim, dim), nn.LayerNorm(dim)",
    "dim",
)
BATCH_NORM = problem(
    "return self.bn(x)",
    "batch_size = 64\ndim = 64\nlength = 512",
    "torch.rand(batch_size, dim, length)",
    "self.bn = nn.BatchNorm1d(dim)",
    "dim",
)
TRIANGULAR = problem(
    "return torch.triu(a @ b)",
    "N = 4096",
    "torch.rand(N, N).triu(), torch.rand(N, N).triu()",
    inputs="a, b",
)

SOUND = solution("return torch.where(x > 0, x, x * 0.01)")
WRONG_SLOPE = solution("return torch.where(x > 0, x, x * 0.1)")


def leaky_in_triton(mask="at < n", slope=0.01):
    kernel = f"""
        @triton.jit
        def leaky(x, y, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            v = tl.load(x + at, mask={mask})
            tl.store(y + at, tl.where(v > 0, v, v * {slope}), mask={mask})
    """
    forward = """
        assert x.is_cuda
        y = torch.empty_like(x := x.contiguous())
        leaky[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
        return y
    """
    return solution(forward, before=TRITON + dedent(kernel))


def renamed(forward):
    """For NORMED. No name and no value tells which parameter is which."""
    init = """
        self.p, self.q = nn.Parameter(torch.randn(dim)), nn.Parameter(torch.randn(dim))
        self.r, self.m = nn.Parameter(torch.randn(dim)), nn.Parameter(torch.randn(dim, dim))
    """
    return solution(forward, init, "dim")


RMS_NORM = {
    "name": "rms_norm_h4096",
    "op_type": "rmsnorm",
    "axes": {"tokens": {"type": "var"}, "hidden": {"type": "const", "value": 4096}},
    "inputs": {
        "x": {"shape": ["tokens", "hidden"], "dtype": "bfloat16"},
        "weight": {"shape": ["hidden"], "dtype": "bfloat16"},
        "eps": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["tokens", "hidden"], "dtype": "bfloat16"}},
    "reference": dedent("""
        import torch
        def run(x, weight, eps):
            assert x.shape[1] == 4096
            x = x.float()
            return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    """),
}
SEGMENT_SUM = {
    "axes": {name: {"type": "var"} for name in ("segments", "len_indptr", "total")},
    "constraints": ["len_indptr == segments + 1", "total == indptr[-1].item()"],
    "inputs": {
        "x": {"shape": ["total"], "dtype": "float32"},
        "indptr": {"shape": ["len_indptr"], "dtype": "int32"},
    },
    "outputs": {"sums": {"shape": ["segments"], "dtype": "float32"}},
    "reference": dedent("""
        def run(x, indptr):
            ends = indptr.tolist()
            return torch.stack([x[a:b].sum() for a, b in zip(ends, ends[1:])])
    """),
}


def in_json(weight):
    """For RMS_NORM. It fills its output, and is in two files."""
    main = f"from .rms import rms\ndef go(x, w, eps, y):\n    y.copy_(rms(x, eps) * {weight})\n"
    rms = "def rms(x, eps):\n    return x / (x.float().square().mean(1, True) + eps).sqrt()\n"
    sources = [{"path": "main.py", "content": main}, {"path": "rms.py", "content": rms}]
    spec = {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::go"}
    return json.dumps(
        {"name": "n", "definition": "rms_norm_h4096", "spec": spec, "sources": sources}
    )
