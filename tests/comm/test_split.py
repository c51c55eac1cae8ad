import numpy as np
import pytest

import ccl
from support import ranks
from support.oracle import refused
from support.processes import wait_until
from support.threads import as_ranks, config, each, on_threads


def split_in_every_way(comm):
    colors, keys = [7, 1 << 40, 7, None, 7], [2, 0, -1, 0, 2]
    child = comm.split(colors[comm.rank], keys[comm.rank])
    if child is None:
        return None
    with child, child.split(child.rank // 2) as grandchild:
        assert child.all_gather(comm.rank).tolist() == child.parent_ranks
        assert child.parent_ranks[child.rank] == comm.rank
        assert child.device == comm.device
        family = grandchild.all_gather(comm.rank).tolist()
        return child.parent_ranks, child.local_size, family


def test_ranks_are_ordered_by_key_and_then_by_rank():
    assert ranks.run(split_in_every_way, 5, placement="mixed") == [
        ([2, 0, 4], 2, [2, 0]),
        ([1], 1, [1]),
        ([2, 0, 4], 2, [2, 0]),
        None,
        ([2, 0, 4], 1, [4]),
    ]


@as_ranks(4)
def test_strings_and_tuples_are_colors(comm):
    for colors, expected in [
        (["1", 1, np.str_("1"), (1,)], [[0, 2], [1], [0, 2], [3]]),
        ([("tp", np.int64(-1)), "tp", ("tp", -1), ()], [[0, 2], [1], [0, 2], [3]]),
        (["", "\udc80é", "", "\udc80é"], [[0, 2], [1, 3], [0, 2], [1, 3]]),
    ]:
        with comm.split(colors[comm.rank]) as child:
            assert child.all_gather(comm.rank).tolist() == expected[comm.rank]
    for color in b"tp", ["tp"], ("tp", 0.5), ((1,),), (None,):
        refused("expected an integer in .*, a string, a tuple", comm.split, color)


def test_a_child_follows_a_variable_that_was_set_after_its_parent_was_made(monkeypatch):
    with ccl.init() as comm:
        monkeypatch.setenv("CCL_TIMEOUT", "77")
        with comm.split(0) as child:
            assert child.config.timeout == 77


def test_a_hash_is_common_to_one_childs_ranks_and_to_no_other():
    def hashes(comm):
        with comm.split(comm.rank // 2) as first, comm.split(comm.rank // 2) as second:
            return comm.hash, first.hash, second.hash

    table = on_threads(hashes, 4)
    assert (table[0], table[2]) == (table[1], table[3])
    assert len({*table[0], *table[2]}) == 5


@as_ranks(2, transport="tcp", deterministic=True)
def test_a_child_inherits_the_config_unless_it_is_given_one(comm):
    with comm.split(0) as heir, comm.split(0, config=ccl.Config(name="own")) as other:
        assert (heir.config, heir.transport_to(1 - comm.rank)) == (comm.config, "tcp")
        assert (other.config.name, other.transport_to(1 - comm.rank)) == ("own", "shm")


@pytest.mark.parametrize("split_share", [False, True])
def test_a_child_outlives_its_parent(split_share):
    def outlive(comm):
        with comm.split(0) as child:
            comm.close()
            return child.all_reduce(np.ones(99_999), async_op=True).wait()[-1]

    assert on_threads(outlive, 3, split_share=split_share) == [3] * 3


@as_ranks(2)
def test_parent_and_child_fail_on_their_own(comm):
    with comm.split(0) as doomed, comm.split(0) as sibling:
        if comm.rank == 0:
            doomed.abort()
        with pytest.raises(ccl.AbortedError):
            doomed.barrier()
        assert comm.all_reduce(1) == 2
        sibling.barrier()
        comm.abort()
        assert sibling.all_reduce(1) == 2


@as_ranks(2, split_share=True)
def test_split_share_shares_the_abort_flag(comm):
    with comm.split(comm.rank, config=config()) as child:  # The parent's setting decides.
        comm.barrier()
        if comm.rank == 0:
            comm.recv(np.zeros(1), 1)
            child.abort("all of us")
        else:
            comm.send(0.0, 0)
        wait_until(lambda: child.error)
        with pytest.raises(ccl.AbortedError, match="all of us"):
            comm.barrier()


def test_a_split_that_does_not_block_lets_one_thread_make_every_child():
    comms = ccl.comm_init_all(2, config(blocking=False))
    children = [comms[0].split(0)]
    assert children[0].state == "initializing"
    children.append(comms[1].split(0))
    with ccl.group():
        works = [child.all_reduce(child.rank + 1) for child in children]
    assert [work.wait() for work in works] == [3, 3]
    each(lambda comm: comm.close(), children + comms)


@as_ranks(3)
def test_a_bool_is_a_color(comm):
    for color in (comm.rank < 2, np.int8(comm.rank) < 2):
        with comm.split(color) as child:
            assert child.parent_ranks == ([0, 1] if color else [2])


@as_ranks(2)
def test_a_bad_split_leaves_the_parent_usable(comm):
    refused("color=-1.*None", comm.split, -1)
    refused("color=0.5", comm.split, 0.5)
    refused("key=0.5", comm.split, 0, 0.5)
    refused("timeout=0", comm.split, 0, timeout=0)
    refused("expected a ccl.Config", comm.split, 0, config={})
    with pytest.raises(ccl.MismatchError, match="differ in deterministic"):
        comm.split(0, config=ccl.Config(deterministic=comm.rank == 0))
    assert comm.all_reduce(1) == 2


def test_a_split_takes_a_timeout_which_its_child_does_not_inherit():
    comms = ccl.comm_init_all(2, config())
    children = each(lambda comm: comm.split(0, timeout=50), comms)
    assert children[0].config == comms[0].config
    with pytest.raises(ccl.WaitTimeoutError, match=r"(?s)rank 1 in split\(\).*now 0.2 s"):
        comms[0].split(0, timeout=0.2)
    wait_until(lambda: comms[1].error)
    each(ccl.Communicator.close, children + comms)
