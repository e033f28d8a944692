"""Runs a default `check` on the sound and the faulty inference kernels.

python -m tests.bench.score_inference [--seed 0] [--only GLOB]
"""

import argparse
import sys
import time
from fnmatch import fnmatch

from fuzzer import check
from tests.inference.families import BUGS, SOUND


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", default=["*"], help="globs of kernel names")
    args = parser.parse_args()
    wrong = 0
    for name, entry in (SOUND | BUGS).items():
        if any(fnmatch(name, glob) for glob in args.only):
            started, failure = time.monotonic(), ""
            try:
                summary = check(entry.kernel, entry.op, seed=args.seed, out=None, **entry.limits)
            except AssertionError as error:
                failure = str(error)
            is_right = bool(failure) == (name in BUGS)
            wrong += not is_right
            outcome = "failed" if failure else f"passed {summary.cases} cases"
            print(
                f"{name:<44}{time.monotonic() - started:4.0f} s  {outcome}",
                "WRONG" * (not is_right),
            )
            print(failure, flush=True)
    print(f"{wrong} wrong verdicts")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
