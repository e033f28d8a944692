"""Counts the sound kernels that a default `check` fails.

python -m tests.bench.score_production [FILE.py ...] [--seed 0] [--only GLOB]

Each file lists its kernels in `CASES`, as (kernel, op, limits).
"""

import argparse
import importlib
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

from fuzzer import check

FILES = sorted((Path(__file__).parent / "production").glob("*_kernels.py"))


def cases(files):
    for file in files:
        sys.path.insert(0, str(file.resolve().parent))
        yield from importlib.import_module(file.stem).CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, default=FILES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="ok_*", help="a glob of kernel names")
    args = parser.parse_args()
    chosen = [case for case in cases(args.files) if fnmatch(case[0].__name__, args.only)]
    failed = 0
    for kernel, op, limits in chosen:
        started = time.monotonic()
        try:
            outcome = f"passed {check(kernel, op, seed=args.seed, out=None, **limits).cases} cases"
        except AssertionError as error:
            failed, outcome = failed + 1, f"FAILED\n{error}"
        print(f"{kernel.__name__:<44}{time.monotonic() - started:5.0f} s  {outcome}", flush=True)
    print(f"{failed} of {len(chosen)} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
