"""Runs the script of every finding in some campaigns, where ulpfuzz cannot be imported.

    python -m tests.bench.check_repros DIR...

Each must fail. For a zoo kernel it must also pass once a correct kernel is in that one's place.
`python -m tests.bench.score_zoo --out DIR` leaves a campaign for each kernel of the zoo.
"""

import argparse
import inspect
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from fuzzer.kernels.backends import backend_kernel
from fuzzer.kernels.convention import read_convention
from fuzzer.kernels.loading import load_kernel
from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.script import script_for
from tests.repro.standalone import Runner, clearest_failures

ZOO = Path(__file__).with_name("zoo")

# Torch's function on contiguous float64 copies, rounded once, under the faulty kernel's signature.
_CORRECT = '''
import sys
{imports}
sys.path.insert(0, {zoo!r})
from scaffold import double, with_values
import torch, torch.nn.attention

{blocks}

def rounded(exact, dtype):
    if not exact.is_floating_point():
        return exact
    wide = exact.detach().float()
    if dtype.itemsize < 4:  # rounding to odd first makes the second rounding harmless
        inexact, over = wide != exact, wide.abs() > exact.abs()
        bits = (wide.view(torch.int32) - over.int()) | inexact.int()
        wide = torch.where(wide.isfinite(), bits.view(torch.float32), wide)
    return with_values(exact.to(dtype), (exact if dtype == torch.float64 else wide).detach())

def exact_gelu(x, approximate="none"):
    """torch's own cancels in the left tail, in float64 too."""
    if approximate == "tanh":
        return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    return x * torch.erfc(-x / 2**0.5) / 2

def correct(*args, **kwargs):
    given = dict(zip({order}, args)) | kwargs
    given = {{{meanings}.get(name, name): value for name, value in given.items()}}
    out, wide = given.pop("out", None), {{name: double(value) for name, value in given.items()}}
    dtype = {result_dtype}
    required = [wide.get(name, -1) for name in {required}]
    optional = {{name: v for name, v in wide.items() if name not in {required} + ["out"]}}
    function = exact_gelu if {is_gelu} else {function}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the other hides NaN
        result = function(*required, **optional)
    for name in ("running_mean", "running_var"):
        if given.get(name) is not None:
            given[name].copy_(wide[name])
    if isinstance(result, tuple):
        return tuple(rounded(each, dtype) for each in result)
    return rounded(result, dtype) if out is None else out.copy_(rounded(result, dtype))
'''


def correct_kernel(failure, home):
    """Writes it, and gives its FILE:NAME."""
    kernel, excerpt = load_kernel(failure.kernel), Excerpt("torch")
    op, signature = kernel.op, inspect.signature(kernel.origin.function)
    function = excerpt.expression(backend_kernel("torch", op.name).call)
    text = _CORRECT.format(
        zoo=str(ZOO),
        imports="\n".join(excerpt.imports),
        blocks="\n".join(excerpt.blocks.values()),
        order=list(op.parameters if "args" in signature.parameters else signature.parameters),
        meanings={own: name for name, own in read_convention(op, signature, {}, "").names.items()},
        result_dtype=f"torch.{failure.case.result_dtype}",
        required=[name for name in op.parameters if name not in op.defaults],
        function=function,
        is_gelu=op.name == "gelu",
    )
    (file := Path(home, "correct.py")).write_text(text)
    return f"{file}:correct"


def passes_when_mended(runner, failure):
    script = script_for(failure, kernel=correct_kernel(failure, runner.home))
    status, printed = runner.run(script.text, f"mended_{failure.finding}")
    return status == 0, printed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaigns", nargs="+")
    parser.add_argument("--keep", help="leave the scripts in this folder")
    options = parser.parse_args()
    counts, lines = Counter(), []
    with tempfile.TemporaryDirectory() as home, closing(Runner(options.keep or home)) as runner:
        for failure in (f for each in options.campaigns for f in clearest_failures(each)):
            lines.append(script_for(failure).text.count("\n"))
            checks = {"fail": runner.shows(failure)}
            if failure.kernel.name.rpartition(":")[2].startswith(("bug_", "two_")):
                checks["pass with a correct kernel"] = passes_when_mended(runner, failure)
            for wanted, (does, printed) in checks.items():
                counts[wanted, does] += 1
                if not does:
                    print(f"does not {wanted}: {failure.finding} {failure.kernel.name}")
                    print(f"  {failure.verdict.severity} {failure.cause.title}\n  {printed[-400:]}")
    for wanted in dict.fromkeys(wanted for wanted, _ in counts):
        print(f"{counts[wanted, True]} of {counts[wanted, True] + counts[wanted, False]} {wanted}")
    print(f"median length {statistics.median(lines):.0f} lines, longest {max(lines):,}")
    return any(not does for _, does in counts)


if __name__ == "__main__":
    sys.exit(main())
