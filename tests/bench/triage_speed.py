"""Times `ulpfuzz triage` on a million failure rows, and `ulpfuzz --help`.

python -m tests.bench.triage_speed
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow as pa

from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row
from fuzzer.store.schema import SCHEMAS
from tests.store.made import failure

FILES, ROWS, FINDINGS = 100, 10_000, 1000
ULPFUZZ = Path(sys.executable).with_name("ulpfuzz")


def fill(location):
    folder, schema = Folder.create(location), SCHEMAS["failures"]
    made = [failure_row(failure(f"trigger {i % FINDINGS}", numel=1 + i % 97)) for i in range(ROWS)]
    table = pa.Table.from_pylist(made, schema)
    for file in range(FILES):
        ids = pa.array(f"{file:08x}{row:024x}" for row in range(ROWS))
        folder.write("failures", table.set_column(0, "id", ids), f"part-{file}")


def measured(*words):
    """The median seconds and the most MB, of five runs."""
    runs = []
    for _ in range(5):
        started = time.perf_counter()
        process = subprocess.Popen([ULPFUZZ, *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        runs.append((time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6))
    return median(seconds for seconds, _ in runs), max(size for _, size in runs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            [sys.executable, "-c", f"import {__spec__.name} as t; t.fill({out!r})"], check=True
        )
        seconds, size = measured("triage", out)
    print(f"triage of {FILES * ROWS:,} rows, {FINDINGS:,} findings: {seconds:.2f} s, {size:.0f} MB")
    print(f"--help: {measured('--help')[0]:.2f} s")
