from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzzer.refs.errors import InputError
from fuzzer.store.folder import Folder
from fuzzer.store.rows import failure_row
from fuzzer.store.schema import FORMAT_VERSION, SCHEMAS, VERSION_KEY
from tests.store.made import failure


@pytest.fixture
def folder(tmp_path):
    folder = Folder.create(str(tmp_path / "a b%20#?"))
    folder.append("failures", [failure_row(failure("sound"))])
    return folder


@pytest.fixture
def file(folder):
    """A second one, for a test to spoil."""
    return Path(folder.append("failures", [failure_row(failure("spoilt"))]))


def rewrite(file, version, change=lambda table: table):
    table = change(pq.read_table(file))
    pq.write_table(table.replace_schema_metadata({VERSION_KEY: str(version)}), file)


def flip_a_bit(file, column):
    group = pq.read_metadata(file).row_group(0)
    chunk = next(
        c for c in map(group.column, range(group.num_columns)) if c.path_in_schema == column
    )
    content = bytearray(file.read_bytes())
    content[chunk.data_page_offset - 1] ^= 1  # the last byte of its values
    file.write_bytes(content)


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-20]),
    "a flipped bit": lambda file: flip_a_bit(file, "numel"),
    "foreign": lambda file: pq.write_table(pa.table({"id": [1]}), file),
    "no version": lambda file: rewrite(file, "one"),
    "a column short": lambda file: rewrite(file, 1, lambda table: table.drop_columns("title")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_once_and_the_rest_is_read(folder, file, damage, caplog):
    DAMAGE[damage](file)
    for _ in range(2):
        assert folder.read("failures")["trigger"].to_pylist() == ["sound"]
    (message,) = caplog.messages
    assert file.name in message
    assert "\n" not in message


def test_a_failure_whose_values_are_damaged_is_not_shown(folder, file, cli):
    flip_a_bit(file, "expected_data")
    result = cli("show", folder.location, failure("spoilt").finding)
    assert (result.status, result.stdout, file.name in result.stderr) == (2, "", True)


def test_a_column_that_is_added_within_a_version_does_no_harm(folder, file):
    rewrite(file, FORMAT_VERSION, lambda table: table.append_column("later", [[1]]))
    assert folder.read("failures").num_rows == 2


def test_a_newer_format_is_refused(folder, file, cli):
    rewrite(file, FORMAT_VERSION + 1)
    cli("triage", folder.location).assert_refused(file.name, "upgrade")


def test_files_that_are_not_finished_or_not_parquet_are_passed_over(folder, file, caplog):
    for name in (".next.parquet.tmp", "._apple.parquet", "notes.txt"):
        file.with_name(name).write_text("no table")
    assert folder.read("failures").num_rows == 2
    assert not caplog.messages


def test_a_new_folder_reads_as_empty_tables_by_path_and_by_uri(tmp_path):
    Folder.create(tmp_path.as_uri())
    for table, schema in SCHEMAS.items():
        assert pq.read_table(tmp_path / table).column_names == schema.names
        assert Folder.open(str(tmp_path)).read(table).num_rows == 0


def test_undoing_removes_only_what_was_made(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    for location in (folder.location, tmp_path / "empty", tmp_path / "empty/new/deep"):
        Folder.create(str(location)).undo_create()
    assert set(tmp_path.rglob("*")) == before


def test_a_folder_that_cannot_take_one_table_is_left_as_it_was(tmp_path):
    (tmp_path / "coverage").write_text("mine")
    with pytest.raises(InputError, match="cannot write"):
        Folder.create(str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
