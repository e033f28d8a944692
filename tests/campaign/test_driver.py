"""The driver with real workers, each a supervisor and its child, on devices that are pretended."""

import errno
import tempfile
from concurrent.futures import Future
from dataclasses import replace

import pytest

from fuzzer.campaign.events import BatchDone, Incident, Stored
from fuzzer.campaign.schedule import Budget
from fuzzer.campaign.workers import LocalWorker
from fuzzer.model.report import Health
from fuzzer.model.work import Batch, Settings
from fuzzer.refs.errors import InputError
from fuzzer.store import writer
from fuzzer.store.files import Files
from tests.campaign.harness import Campaign
from tests.cli.commands import rows
from tests.cli.sample import copy_kernels, target

SETTINGS = Settings(dtypes=("float32",), shrink_s=0.3)


def failing(error):
    future = Future()
    future.set_exception(error)
    return future


class Device(LocalWorker):
    """On it, `correct` is really the function that the slot names."""

    def __init__(self, slot):
        super().__init__(SETTINGS)
        self.accelerator, self.unit, self.function = slot

    def start(self):
        device = super().start().result()
        done = Future()
        done.set_result(replace(device, accelerator=self.accelerator, unit=self.unit))
        return done

    def submit(self, job):
        asked = job.target.kernel if isinstance(job, Batch) else job.kernel
        real = target(self.function).kernel if asked == target("correct").kernel else asked

        def run():
            if not isinstance(job, Batch):
                return self._supervisor.run(replace(job, kernel=real))
            report = self._supervisor.run(replace(job, target=replace(job.target, kernel=real)))
            names = {f.finding: replace(f, kernel=asked).finding for f in report.failures}
            report.failures = [replace(f, kernel=asked) for f in report.failures]
            for sighting in [s for s in report.sightings if s.finding in names]:
                renamed = sighting._replace(finding=names[sighting.finding])
                report.sightings[renamed] = report.sightings.pop(sighting)
            return report

        return self._thread.submit(run)


class Devices:
    limit, may_grow = 99, False

    def __init__(self, *slots, worker=Device):
        self.present, self.spawn = list(slots), worker

    def slots(self):
        return self.present


def sound(unit="0", accelerator="A"):
    return accelerator, unit, "correct"


def cases_in(folder):
    return sum(row["cases"] for row in rows(folder, "coverage"))


def test_a_failure_is_on_disk_before_anyone_hears_of_it(tmp_path):
    heard = []

    def listen(event):
        if isinstance(event, Stored):
            assert event.failure.finding in {row["finding"] for row in rows(tmp_path, "failures")}
            heard.append(event)

    campaign = Campaign(tmp_path, [target("wrong")], Devices(sound()))
    assert campaign.run(Budget(cases=2000), [listen], lambda: bool(heard)) == "interrupted"
    assert 0 < cases_in(tmp_path) == campaign.recorder.total.cases < 2000


def test_counts_are_saved_even_if_a_listener_fails(tmp_path):
    campaign = Campaign(tmp_path, [target("correct")], Devices(sound()))
    with pytest.raises(ZeroDivisionError):
        campaign.run(Budget(cases=40), [lambda event: isinstance(event, BatchDone) and 1 / 0])
    assert cases_in(tmp_path) == campaign.recorder.total.cases > 0


def test_a_lost_worker_is_replaced_and_its_cases_are_run_by_another(tmp_path):
    hired = []

    class Unreachable(Device):
        def submit(self, job):
            hired.append(self)
            is_first = self is hired[0]
            return failing(ConnectionError("the node died")) if is_first else super().submit(job)

    campaign = Campaign(tmp_path, [target("correct")], Devices(sound(), worker=Unreachable))
    assert campaign.run(Budget(cases=40)) == "finished"
    assert cases_in(tmp_path) == 40
    (row,) = rows(tmp_path, "incidents")
    assert (row["kind"], row["message"]) == ("worker_lost", "the node died")
    assert rows(tmp_path, "failures") == []


def test_a_worker_that_is_refused_leaves_the_work_to_the_others(tmp_path):
    class Picky(Device):
        def start(self):
            return failing(InputError("no device")) if self.unit == "1" else super().start()

    campaign = Campaign(tmp_path, [target("correct")], Devices(sound(), sound("1"), worker=Picky))
    assert (campaign.run(Budget(cases=20)), cases_in(tmp_path)) == ("finished", 20)
    assert [(i.kind, i.message) for i in campaign.told(Incident)] == [("refusal", "no device")]


def test_each_accelerator_type_gets_every_target_and_the_other_s_findings(tmp_path):
    source = Devices(("old", "0", "wrong"), sound("1", "new"))
    campaign = Campaign(tmp_path, [target("correct"), target("prints")], source)
    assert campaign.run(Budget(cases=300)) == "finished"
    covered = {(row["accelerator"], row["kernel"]) for row in rows(tmp_path, "coverage")}
    assert len(covered) == 4
    failures = rows(tmp_path, "failures")
    assert {row["accelerator"] for row in failures} == {"old"}
    assert {(r["finding"], r["accelerator"], r["verdict"]) for r in rows(tmp_path, "retrials")} == {
        (row["finding"], "new", "passed") for row in failures
    }
    assert rows(tmp_path, "incidents") == []


@pytest.mark.parametrize("function", ["wrong", "segfaults"])
def test_a_device_that_fails_what_its_twin_passes_is_quarantined(tmp_path, function):
    campaign = Campaign(tmp_path, [target("correct")], Devices(sound(), ("A", "bad", function)))
    campaign.run(Budget(), until=lambda: bool(campaign.told(Incident)))
    (incident,) = rows(tmp_path, "incidents")
    assert (incident["kind"], incident["place"][:7]) == ("quarantine", "bad (A)")
    assert rows(tmp_path, "failures") == []
    assert {row["unit"] for row in rows(tmp_path, "quarantined")} == {"bad"}


@pytest.mark.parametrize("function", ["wrong", "flaky"])
def test_a_kernel_that_fails_on_both_twins_is_a_finding(tmp_path, tmp_path_factory, function):
    file = copy_kernels(tmp_path_factory.mktemp("kernels"))
    campaign = Campaign(tmp_path, [target(function, file)], Devices(sound(), sound("1")))
    assert campaign.run(Budget(cases=60)) == "finished"
    assert campaign.told(Stored)
    assert rows(tmp_path, "incidents") == []


def test_with_every_device_in_quarantine_the_campaign_is_stranded(tmp_path):
    class Ailing(Device):
        def submit(self, job):
            report = super().submit(job).result()
            return self._thread.submit(replace, report, health=Health(diagnosis="smoke"))

    campaign = Campaign(tmp_path, [target("wrong")], Devices(sound(), worker=Ailing))
    assert campaign.run(Budget()) == "stranded"
    assert (rows(tmp_path, "failures"), cases_in(tmp_path)) == ([], 0)


@pytest.fixture
def outage(monkeypatch):
    """While it holds an error, every write to a folder named `o` raises that."""
    errors, put = [], Files.put

    def unreliable(files, name, content):
        if errors and files.path().endswith("/o"):
            raise errors[0]
        put(files, name, content)

    monkeypatch.setattr(Files, "put", unreliable)
    monkeypatch.setattr(writer, "RETRY_S", 0.1)
    return errors


def test_failures_wait_out_an_outage_of_the_storage(tmp_path, outage):
    campaign = Campaign(tmp_path / "o", [target("wrong")], Devices(sound()))
    outage.append(OSError(errno.EIO, ""))

    def has_recovered():
        if campaign.recorder.unsaved and len(campaign.told(Incident)) > 2:
            outage.clear()
        return bool(campaign.told(Stored))

    campaign.run(Budget(), until=has_recovered)
    assert (
        campaign.told(Stored)[0].failure.finding == rows(tmp_path / "o", "failures")[0]["finding"]
    )
    assert [row["kind"] for row in rows(tmp_path / "o", "incidents")] == ["storage"]


def test_failures_that_the_folder_never_takes_are_rescued(tmp_path, outage, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    campaign = Campaign(tmp_path / "o", [target("wrong")], Devices(sound()))
    outage.append(OSError(errno.EIO, ""))

    def lose_patience():
        if campaign.recorder.unsaved:
            monkeypatch.setattr(writer, "PATIENCE_S", 0)

    assert campaign.run(Budget(), until=lose_patience) == "stranded"
    assert len(rows(campaign.recorder.rescued, "failures")) == campaign.recorder.unsaved > 0
