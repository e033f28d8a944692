from collections import Counter

import pytest

from fuzzer.cluster.placement import Seat, seats
from fuzzer.refs.errors import InputError


def node(name, alive=True, **resources):
    return {"NodeID": name, "Alive": alive, "Resources": resources}


MIXED = [node("head", CPU=2), node("a", CPU=8, GPU=2), node("b", CPU=8, GPU=1)]


def test_one_actor_on_each_accelerator():
    placed = seats([*MIXED, node("dead", False, GPU=8)], None, None)
    assert Counter(placed) == {Seat("a", "cuda", "GPU", 1): 2, Seat("b", "cuda", "GPU", 1): 1}


def test_one_on_each_core_where_there_is_none_or_when_asked():
    assert seats([node("a", CPU=3)], None, None) == [Seat("a", "cpu", "CPU", 1)] * 3
    assert len(seats(MIXED, "cpu", None)) == 18


def test_a_few_workers_span_the_nodes():
    assert {seat.node_id for seat in seats(MIXED, "cpu", 3)} == {"head", "a", "b"}


@pytest.mark.parametrize("workers", range(1, 30))
def test_no_node_is_asked_for_more_than_it_has(workers):
    placed = seats(MIXED, "cuda", workers)
    assert len(placed) == workers
    for name, gpus in (("a", 2), ("b", 1)):
        here = [seat for seat in placed if seat.node_id == name]
        assert len(here) <= gpus * int(1 / placed[0].amount)  # a share cannot straddle two GPUs


def test_a_missing_resource_is_refused_because_ray_would_wait_forever():
    with pytest.raises(InputError, match=r"NPU resource.*only CPU, GPU"):
        seats(MIXED, "npu", None)
