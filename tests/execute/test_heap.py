"""What a long-lived worker does with the memory of a large case."""

import sys

from tests.cli.commands import run_command

LARGE_CASE = """
import gc, psutil
from fuzzer.execute.heap import keep_freed_memory, release_freed_memory

def show():
    print(psutil.Process().memory_info().rss - before >> 20)

keep_freed_memory()
gc.disable()
before = psutil.Process().memory_info().rss
freed, cycle = ([b"x" * 2**20 for _ in range(64)] for _ in range(2))
cycle.append(cycle)
del freed, cycle
show()
release_freed_memory()
show()
"""


def test_it_is_kept_for_the_next_case_and_then_released(tmp_path):
    result = run_command("-c", LARGE_CASE, cwd=tmp_path, program=[sys.executable])
    kept_mib, left_mib = map(int, result.stdout.split())
    assert (kept_mib > 120, left_mib < 8) == (True, True), result
