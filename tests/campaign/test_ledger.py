from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzer.campaign.ledger import MOST_ROWS, Ledger
from fuzzer.store.compaction import compact, files_of
from fuzzer.store.folder import Folder, new_name
from fuzzer.store.rows import failure_row
from tests.cli.commands import rows
from tests.store.made import failure


def on(accelerator, made):
    return replace(made, place=replace(made.place, accelerator=accelerator))


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=40))
def test_the_smallest_are_kept_once_each_in_any_order(sizes):
    ledger = Ledger("c")
    stored = [row for size in sizes if (row := ledger.admit(failure(numel=size)))]
    left = sorted(row["numel"] for row in stored if row["id"] not in ledger.dropped)
    assert left == sorted(set(sizes))[:MOST_ROWS]
    assert [f.case.numel for f in ledger.clearest.values()] == [min(sizes)]
    assert Ledger("c", stored).dropped == ledger.dropped, "a resumed run must agree"


def test_each_dtype_and_each_accelerator_type_keeps_a_row():
    ledger = Ledger("c")
    ledger.admit(failure(numel=99, dtype="float16"))
    ledger.admit(on("other", failure(numel=98)))
    for size in range(1, 30):
        ledger.admit(failure(numel=size))
    assert sorted(row["numel"] for row in ledger.rows()) == [*range(1, MOST_ROWS), 98, 99]


def test_a_failure_whose_shrinking_was_cut_short_gives_way_to_its_minimized_kin():
    rough, stranger, fine = (
        replace(failure(trigger, numel=size, minimized=size == 2), fingerprint=fingerprint)
        for trigger, size, fingerprint in (("", 50, "a"), ("layout", 60, "b"), ("size", 2, "a"))
    )
    ledger = Ledger("c")
    first = ledger.admit(rough)
    assert ledger.admit(stranger) and ledger.admit(fine) and not ledger.admit(rough)
    assert ledger.dropped == {first["id"]}
    assert {f.finding for f in ledger.findings} == {stranger.finding, fine.finding}
    assert ledger.clearest.keys() == {stranger.finding, fine.finding}


def test_compaction_merges_drops_and_undoubles_and_spares_all_else(tmp_path):
    folder = Folder.create(str(tmp_path))
    for campaign, ids in (("ours", "ab"), ("ours", "bc"), ("ours", "d"), ("theirs", "x")):
        made = [{"id": id_, **failure_row(failure())} for id_ in ids]
        folder.append("failures", made, new_name(campaign))
    (damaged := tmp_path / "failures/ours-damaged.parquet").write_text("half")
    compact(folder, "ours", files_of(folder, "ours"), {"c", "x"})
    damaged.unlink()
    assert len(files_of(folder, "ours")) == 1
    assert sorted(row["id"] for row in rows(tmp_path, "failures")) == ["a", "b", "d", "x"]


def test_a_reader_misses_no_row_when_files_are_compacted_under_it(tmp_path):
    folder = Folder.create(str(tmp_path))
    for id_ in "abcd":
        folder.append("failures", [{"id": id_, **failure_row(failure())}], new_name("ours"))
    seen = set()
    for part in Folder.open(str(tmp_path)).scan("failures", ["id"]):
        seen.update(part["id"].to_pylist())
        if len(seen) == 1:
            compact(folder, "ours", files_of(folder, "ours"), ())
    assert seen == set("abcd")
