import json
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from fuzzer.refs.errors import InputError
from fuzzer.store import lease
from fuzzer.store.folder import Folder
from fuzzer.store.lease import Lease
from tests.cli.commands import eventually


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_S", 0.05)
    return Folder(str(tmp_path))


def on_another_machine(folder):
    distant = Lease(folder)
    distant._claim |= {"processes": "elsewhere", "node": "far"}
    return distant


def test_a_second_driver_is_refused_until_the_first_has_left(folder, tmp_path):
    with Lease(folder), pytest.raises(InputError, match="in use by process"), Lease(folder):
        pass
    with Lease(folder):
        assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_a_driver_on_another_machine_is_known_by_its_heartbeat(folder):
    with on_another_machine(folder), pytest.raises(InputError, match="on far"), Lease(folder):
        pass


def test_a_silent_driver_is_ousted_and_finds_that_out(folder, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_S", 0.3)
    frozen = on_another_machine(folder)
    frozen._claim["held"] = True
    frozen._write()
    with Lease(folder) as successor:
        frozen._beat()
        assert (frozen.is_lost, successor.is_lost) == (True, False)


def test_a_claim_from_long_ago_is_not_waited_for(folder, tmp_path, caplog):
    claim = {"processes": "elsewhere", "held": True, "time": time.time() - 3600}
    (stale := tmp_path / ".driver-old.json").write_text(json.dumps(claim))
    with Lease(folder):
        assert (stale.exists(), caplog.messages) == (False, [])


@pytest.mark.parametrize("attempt", range(3))
def test_of_drivers_that_start_together_exactly_one_gets_the_folder(folder, attempt):
    gun, outcomes = Barrier(4), []

    def contend(_):
        contender = Lease(folder)
        gun.wait()
        try:
            with contender:
                outcomes.append("held")
                eventually(lambda: len(outcomes) == 4, "the others")
        except InputError:
            outcomes.append("refused")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]
