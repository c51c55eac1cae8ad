import numpy as np
import pytest

import ccl
from support import oracle, ranks
from support.oracle import assert_same, expected, refused
from support.threads import as_ranks, config, each, on_threads


def close_all(comms):
    each(lambda comm: comm.close(), comms)


def test_one_thread_drives_every_rank_in_a_group():
    comms = ccl.comm_init_all([5, 1, 2], config())
    assert [(c.rank, c.size, c.device) for c in comms] == [(0, 3, 5), (1, 3, 1), (2, 3, 2)]
    for length in 3, 3, 120_000:
        inputs = [ranks.values(rank, length) for rank in range(3)]
        with ccl.group():
            works = {
                (name, comm.rank): getattr(comm, name)(inputs[comm.rank].copy())
                for comm in comms
                for name in oracle.COLLECTIVES
            }
            assert not any(work.done() for work in works.values())
        for (name, rank), work in works.items():
            assert work.done()
            if (wanted := expected(name, inputs, rank)) is not None:
                assert_same(work.wait(), wanted, name)
    close_all(comms)


@as_ranks(2)
def test_only_the_outermost_group_runs_and_ranks_need_not_group_alike(comm):
    x, y = np.array([1, 2]), np.array([10])
    if comm.rank == 0:
        with ccl.group():
            with ccl.group():
                inner = comm.all_reduce(x)
            assert (inner.done(), x.tolist()) == (False, [1, 2])
            comm.all_reduce(y)
    else:
        comm.all_reduce(x)
        comm.all_reduce(y)
    assert (x.tolist(), y.tolist()) == ([2, 4], [20])
    with ccl.group():
        pass


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_group_changes_no_bit_even_where_calls_depend_on_each_other(transport):
    def issue(comm):
        generator = np.random.default_rng(0)
        memory = np.random.default_rng(comm.rank).normal(size=(12, 300)).astype(np.float32)
        for _ in range(400):  # More than a link has slots.
            one, other = (memory[row] for row in generator.choice(12, 2, replace=False))
            match generator.integers(6):
                case 0:
                    comm.all_reduce(one, "avg", out=other)
                case 1:
                    comm.broadcast(one[::2], root=int(generator.integers(3)))
                case 2:
                    comm.all_to_all(one, out=other)
                case 3:
                    comm.scan(one[7:50], "avg")
                case 4:
                    comm.all_gather(one[100:200], out=other)
                case 5:
                    comm.reduce_scatter(one, "avg", out=other[50:150])
        return memory

    def compare(comm):
        wanted = issue(comm)
        with ccl.group():
            memory = issue(comm)
        assert_same(memory, wanted)

    on_threads(compare, 3, transport=transport)


@as_ranks(2)
def test_ranks_may_order_their_communicators_differently(comm):
    with comm.split(0) as child:
        arrays = {comm: np.ones(200_000), child: np.full(100_000, 3.0)}
        with ccl.group():
            for each_comm in [comm, child][:: 1 - 2 * comm.rank]:
                each_comm.all_reduce(arrays[each_comm])
        assert [set(x) for x in arrays.values()] == [{2}, {6}]


@as_ranks(2)
def test_an_exception_discards_what_its_group_had_collected(comm):
    x = np.ones(2)
    if comm.rank == 0:
        with pytest.raises(KeyError), ccl.group():
            works = [comm.all_reduce(x), comm.send(x, 1), comm.recv(x, 1)]
            raise KeyError
        for work in works:
            assert work.done()
            with pytest.raises(ccl.UsageError, match="never ran"):
                work.wait()
    with ccl.group():
        kept = comm.all_reduce(5)
        with pytest.raises(KeyError), ccl.group():
            comm.all_reduce(x)
            raise KeyError
    assert (kept.wait(), x.tolist()) == (10, [1, 1])


@as_ranks(2)
def test_a_refusal_in_a_group_on_every_rank_leaves_the_communicator_usable(comm):
    x = np.ones(2)
    with pytest.raises(ccl.ArgumentError, match="root=2"), ccl.group():
        comm.all_reduce(x)
        comm.broadcast(x, root=2)
    with ccl.group():
        refused("root=2", comm.broadcast, x, root=2)
        comm.all_reduce(x)
    assert x.tolist() == [2, 2]


@as_ranks(2)
def test_a_group_that_one_rank_alone_loses_to_a_refusal_is_a_mismatch(comm):
    with pytest.raises(ccl.MismatchError, match=r"test_groups\.py"):
        if comm.rank == 0:
            with pytest.raises(ccl.ArgumentError), ccl.group():
                comm.all_reduce(np.ones(2))
                comm.all_reduce([1, 2])
        comm.all_reduce(np.ones(2))


@as_ranks(1)
def test_waiting_is_refused_inside(comm):
    with ccl.group():
        work = comm.all_reduce(4)
        for call in [
            work.wait,
            lambda: ccl.wait_any([work]),
            lambda: next(work.__await__()),
            lambda: ccl.wait_all([work]),
            comm.probe,
        ]:
            with pytest.raises(ccl.UsageError, match="group"):
                call()
    assert work.wait() == 4


def test_one_thread_may_init_and_split_every_rank_in_a_group():
    unique_id = ccl.get_unique_id()
    with ccl.group():
        comms = [ccl.comm_init_rank(3, unique_id, rank, config()) for rank in range(3)]
    assert [comm.state for comm in comms] == ["ready"] * 3
    with ccl.group():
        children = [comm.split(None if comm.rank == 1 else 0, -comm.rank) for comm in comms]
        totals = [comm.all_reduce(1) for comm in comms]
        with ccl.group():
            for use in children[0].barrier, children[0].wait_ready, lambda: children[0].rank:
                with pytest.raises(ccl.UsageError, match="when the group ends"):
                    use()
    assert children.pop(1) is None
    assert [(child.state, child.rank) for child in children] == [("ready", 1), ("ready", 0)]
    assert [work.wait() for work in totals] == [3] * 3
    close_all(children)
    close_all(comms)


@as_ranks(2)
def test_a_child_may_be_dropped_inside_its_group(comm):
    with ccl.group():
        comm.split(comm.rank)
    assert comm.all_reduce(1) == 2


def test_a_failed_init_is_raised_at_the_groups_end():
    unique_id = ccl.get_unique_id()
    with pytest.raises(ccl.MismatchError), ccl.group():
        comms = [ccl.comm_init_rank(2 + rank, unique_id, rank, config()) for rank in range(2)]
    assert [comm.state for comm in comms] == ["failed"] * 2
    close_all(comms)


@as_ranks(2)
def test_a_discarded_group_fails_its_inits_and_spares_their_parent(comm):
    with pytest.raises(KeyError), ccl.group():
        made = [ccl.comm_init_rank(2, ccl.get_unique_id(), 0), comm.split(0)]
        raise KeyError
    for orphan in made:
        with pytest.raises(ccl.AbortedError, match="KeyError"):
            orphan.wait_ready()
        orphan.close()
    assert comm.all_reduce(1) == 2
