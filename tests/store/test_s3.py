"""A campaign in an S3 mock."""

import json
import sys

import pytest

from tests.cli.commands import ULPFUZZ, Command, require_library, run_command
from tests.cli.sample import NARROW, kernel_options

pytestmark = pytest.mark.slow

OPTIONS = "endpoint_override=127.0.0.1:9100&scheme=http&region=us-east-1"
URI = f"s3://key:hush@bucket/a%20campaign?{OPTIONS}"
ENV = {"AWS_EC2_METADATA_DISABLED": "true"}

MAKE_BUCKET = """
import sys, pyarrow.fs
pyarrow.fs.FileSystem.from_uri(sys.argv[1] + "&allow_bucket_creation=true")[0].create_dir("bucket")
"""

READ = """
import json, sys, pyarrow.fs, pyarrow.parquet as pq
store, root = pyarrow.fs.FileSystem.from_uri(sys.argv[1])
def column(table, name):
    return pq.read_table(f"{root}/{table}", filesystem=store)[name].to_pylist()
cases = sum(column("coverage", "cases"))
print(json.dumps([cases, column("failures", "id"), column("runs", "state")]))
"""


def test_a_campaign_is_written_to_a_bucket_and_resumes_from_it(offline, tmp_path):
    require_library("moto")
    python = {"cwd": tmp_path, "env": ENV, "program": (*offline, sys.executable)}
    ulpfuzz = python | {"program": (*offline, *ULPFUZZ)}
    run = ("run", "--no-ray", "--workers", 1, *NARROW, *kernel_options("wrong"), "--out", URI)

    def read():
        return json.loads(run_command("-c", READ, URI, **python).stdout or "[0, [], []]")

    with Command("-m", "moto.server", "-H", "127.0.0.1", "-p", 9100, **python) as server:
        server.says("Running on")
        run_command(*run, **ulpfuzz).assert_refused("cannot write to s3://bucket/")
        assert run_command("-c", MAKE_BUCKET, URI, **python).status == 0
        with Command(*run, "--duration", "forever", **ulpfuzz) as command:
            finding = command.says(r"found (\w+)")[1]
            command.until(lambda: read()[0], "counts to be saved")
            command.process.kill()
            command.finish()
        before = read()[0]
        result = run_command(*run, "--cases", before + 50, **ulpfuzz)
        assert (result.status, f"resuming after {before:,}" in result.stderr) == (1, True)
        cases, ids, states = read()
        assert (cases, sorted(states)) == (before + 50, ["finished", "running"])
        assert len(set(ids)) == len(ids) > 0
        shown = run_command("show", URI, finding, **ulpfuzz)
    assert shown.stdout.startswith(f"ERROR {finding}")
    assert "hush" not in shown.stdout + result.stdout + result.stderr
