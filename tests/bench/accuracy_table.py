"""Sweeps torch's unary functions, and prints the table of docs/sweeps.md.

    python -m tests.bench.accuracy_table DIR

The sweeps take about 9 minutes of one core. What DIR has already is not swept again.
"""

import subprocess
import sys
from pathlib import Path

from fuzzer.model.selection import Selection
from fuzzer.model.work import Settings
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.sweeps import merged
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.triage.sweeps import sweep_lines

FLOAT32 = "asinh,atan,erf,exp,exp2,expm1,rsqrt,sigmoid,sinh,sqrt,tanh"
DTYPES = ("float16", "bfloat16", "float32")


def sweep(out, ops, dtypes):
    if not out.exists():
        options = ["--no-ray", "--direction", "forward", "--ops", ops, "--dtypes", dtypes]
        command = [sys.executable, "-m", "fuzzer", "sweep", *options, "--out", out]
        assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode in (0, 1)
    return str(out)


def cell(line):
    if not line or not line.max_ulp:
        return ""
    if line.correctly_rounded == "100%":
        return "exact" if line.max_ulp == "0" else "100%"
    where = f" at {line.at}" * bool(line.failing)
    return f"{line.max_ulp}{where}; {line.correctly_rounded}"


def main(home):
    domains = Supervisor(Settings()).survey(Selection(devices=("cpu",))).domains
    unary = {t.kernel.op for t, own in domains.items() if own and own[0].operands == 1}
    folders = [
        sweep(home / "half", ",".join(sorted(unary)), "fp16,bf16"),
        sweep(home / "single", FLOAT32, "fp32"),
    ]
    rows = {}
    for line in sweep_lines(merged(Campaigns.open(*folders).read("sweeps").to_pylist())):
        assert line.inputs.startswith("all") or line.problem, line
        rows.setdefault(line.kernel.removeprefix("torch.").split()[0], {})[line.dtype] = line
    cells = {op: tuple(cell(own.get(dtype)) for dtype in DTYPES) for op, own in rows.items()}
    alike = {own: [op for op in cells if cells[op] == own] for own in cells.values()}
    print(f"| op | {' | '.join(DTYPES)} |\n{'| --- ' * 4}|")
    for own, ops in alike.items():
        print(
            f"| {', '.join(ops)} | {' | '.join(own if any(own) else ['unsupported'] * 2 + [''])} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
