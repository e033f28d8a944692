from pathlib import Path

import pytest

from fuzzer.cluster.shipping import MAX_BYTES, pack, unpack
from fuzzer.refs.errors import InputError

SENT = {"k.py", "sibling.py", "ext.so", "package/__init__.py", "package/csrc/kernel.cu"}
KEPT = {"weights.pt", ".venv/lib/module.py", "notes/draft.py"}


def test_code_beside_a_kernel_is_sent_and_nothing_else(tmp_path):
    for name in SENT | KEPT:
        (file := tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    (tmp_path / "here/package/loop").symlink_to(tmp_path / "here")
    kernel = str(tmp_path / "here/k.py")
    there = Path(unpack(pack([kernel, "", kernel]), tmp_path / "node")[kernel]).parent
    assert there.is_relative_to(tmp_path / "node")
    files = [path for path in there.rglob("*") if path.is_file()]
    assert {str(path.relative_to(there)): path.read_text() for path in files} == {
        n: n for n in SENT
    }


def test_too_much_code_is_refused(tmp_path):
    with (tmp_path / "huge.so").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    (tmp_path / "k.py").touch()
    with pytest.raises(InputError, match="folder of its own"):
        pack([str(tmp_path / "k.py")])
