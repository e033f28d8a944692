from concurrent.futures import Future
from contextlib import closing
from threading import Event

import pytest

from fuzzer.campaign.driver import drive
from fuzzer.campaign.pool import LocalWorker
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget
from fuzzer.model.work import Settings
from fuzzer.store.folder import Folder
from tests.cli.commands import rows
from tests.cli.sample import target


class Unreachable(LocalWorker):
    """As a worker on a node that has gone."""

    def submit(self, batch):
        future = Future()
        future.set_exception(ConnectionError("the node died"))
        return future


@pytest.fixture
def recorder(tmp_path):
    return Recorder(Folder.create(str(tmp_path)), 0)


@pytest.fixture
def worker():
    with closing(LocalWorker(Settings(dtypes=("float32",), shrink_s=0.5), "cpu")) as worker:
        yield worker


def test_a_failure_is_on_disk_before_anyone_hears_of_it(recorder, worker, tmp_path):
    stop = Event()

    def listen(event):
        if event.report.failures:
            assert len(rows(tmp_path, "failures")) == len(event.report.failures)
            stop.set()

    drive([target("wrong")], [worker], Budget(cases=200), 0, recorder, [listen], stop)
    assert 0 < sum(row["cases"] for row in rows(tmp_path, "coverage")) == recorder.total.cases < 200


def test_counts_are_saved_even_if_a_listener_fails(recorder, worker, tmp_path):
    with pytest.raises(ZeroDivisionError):
        drive(
            [target("correct")], [worker], Budget(cases=40), 0, recorder, [lambda _: 1 / 0], Event()
        )
    assert sum(row["cases"] for row in rows(tmp_path, "coverage")) == recorder.total.cases > 0


def test_the_other_workers_carry_on_when_one_is_lost(recorder, worker):
    workers = [worker, Unreachable(Settings(), "cpu")]
    drive([target("correct")], workers, Budget(cases=40), 0, recorder, [], Event())
    assert recorder.total.cases >= 39
    assert recorder.findings == []
    assert "the node died" in recorder.troubles[target("correct")]
