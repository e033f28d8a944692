"""Damage, a storage error and a foreign file are three things."""

import errno
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from fuzzer.store import files
from fuzzer.store.compaction import compact, files_of
from fuzzer.store.files import StorageError
from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row
from tests.store.made import failure
from tests.store.test_folder import DAMAGE, flip_a_bit


class FailingDisk:
    """The local one, on which the first requests of one kind go wrong."""

    def __init__(self, method, times, answer=None):
        self.method, self.times, self.answer = method, times, answer

    def __getattr__(self, name):
        if name == self.method and self.times:
            self.times -= 1
            return self.answer or self.fail
        return getattr(fs.LocalFileSystem(), name)

    def fail(self, *_):
        raise OSError(errno.EIO, "")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RETRY_PAUSES_S", (0,) * len(files.RETRY_PAUSES_S))
    return Folder.create(str(tmp_path))


@pytest.fixture
def file(folder):
    return Path(folder.append("failures", [failure_row(failure()) | {"id": "a"}], "c-1"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_remembered_and_a_foreign_file_is_not(folder, file, damage):
    DAMAGE[damage](file)
    folder.verify()
    assert list(folder.damaged) == [str(file)] * (damage != "foreign")


@pytest.mark.parametrize("method", ["open_input_file", "get_file_info"])
def test_a_passing_storage_error_is_retried(folder, file, method):
    folder.files.filesystem = disk = FailingDisk(method, 3)
    assert folder.read("failures")["id"].to_pylist() == ["a"]
    assert (folder.damaged, disk.times) == ({}, 0)


@pytest.mark.parametrize("method", ["open_input_file", "get_file_info"])
def test_a_lasting_storage_error_is_raised_with_its_cause(folder, file, method):
    folder.files.filesystem = FailingDisk(method, 1000)
    with pytest.raises(StorageError, match=r"cannot read .*failures.*: Input/output error; "):
        folder.read("failures")
    assert not folder.damaged


def test_a_download_that_is_cut_short_is_not_damage(folder, file):
    half = file.read_bytes()[:1000]
    folder.files.filesystem = FailingDisk("open_input_file", 2, lambda _: pa.BufferReader(half))
    assert folder.read("failures")["id"].to_pylist() == ["a"]
    assert not folder.damaged


def test_no_flipped_bit_silently_changes_or_hides_a_row(folder):
    row = {"finding": "f", "fingerprint": "p", "accelerator": "x", "count": 7}
    file = Path(folder.append("sightings", [row], "s"))
    sound, expected = file.read_bytes(), folder.read_file("sightings/s.parquet")
    for position in range(len(sound)):
        content = bytearray(sound)
        content[position] ^= 1 << position % 8
        file.write_bytes(content)
        reader = Folder(folder.uri)
        if not reader.is_damaged("sightings/s.parquet"):
            assert reader.read_file("sightings/s.parquet") == expected or reader.damaged, position


def test_compaction_spares_a_damaged_file_and_the_sound_copy_of_its_row(folder, file):
    folder.write("failures", pq.read_table(file), "c-2")
    flip_a_bit(file, "expected_data")
    before = file.read_bytes()
    sizes = files_of(folder, "c") | {"failures/c-1.parquet": 2**30}  # too large to be merged
    compact(folder, "c", sizes, ())
    assert file.read_bytes() == before
    assert folder.read("failures")["id"].to_pylist() == ["a"]
