"""Ranks that disagree all learn so, and see who passed what."""

import re

import numpy as np
import pytest

import ccl
from support.every_call import COLLECTIVES, share_of
from support.faults import await_every_answer, caught, check, run
from support.processes import wait_until
from support.ranks import PLACEMENTS

pytestmark = pytest.mark.parametrize("placement", PLACEMENTS)


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


# What ranks 0 and 2 do, what rank 1 does, and how the error shows each.
DISAGREEMENTS = [
    (lambda c: c.all_reduce(ones(8)), lambda c: c.all_reduce(ones(9)), "[8]", "[9]"),
    (lambda c: c.all_reduce(ones(8)), lambda c: c.all_reduce(ones(0)), "[8]", "[0]"),
    (lambda c: c.broadcast(ones(0)), lambda c: c.broadcast(ones(8)), "[0]", "[8]"),
    (lambda c: c.all_reduce(ones(2)), lambda c: c.all_reduce(ones(16 << 20)), "[2]", "[16777216]"),
    (lambda c: c.all_gather(ones((2, 3))), lambda c: c.all_gather(ones((3, 2))), "2, 3]", "3, 2]"),
    (lambda c: c.all_reduce(ones(8)), lambda c: c.all_reduce(ones(8, "i4")), "float32", "int32"),
    (lambda c: c.all_reduce(ones(8)), lambda c: c.all_reduce(ones(8), "max"), "op=sum", "op=max"),
    (lambda c: c.broadcast(ones(8), 0), lambda c: c.broadcast(ones(8), 1), "root=0", "root=1"),
    (lambda c: c.broadcast(ones(8), 1), lambda c: c.broadcast(ones(8), 0), "root=1", "root=0"),
    (lambda c: c.reduce(ones(8), root=1), lambda c: c.reduce(ones(8), root=2), "root=1", "root=2"),
    (lambda c: c.gather(ones(1 << 18)), lambda c: c.scan(ones(1 << 18)), "gather(", "scan("),
    (
        lambda c: c.all_gather(ones(2), counts=[2, 1, 2]),
        lambda c: c.all_gather(ones(3), counts=[2, 3, 2]),
        "counts=[2, 1, 2]",
        "counts=[2, 3, 2]",
    ),
    (
        lambda c: c.all_reduce(ones(8)),
        lambda c: (caught(lambda: c.all_reduce(ones(8), "xor")), c.all_reduce(ones(8))),
        "op=sum",
        "refused",
    ),
]


def disagree(me, usual, odd):
    """The error from the call, or else from closing."""
    comm = me.join()
    comm.barrier()
    me.meet()
    error = caught(odd if me.rank == 1 else usual, comm)
    late_error = caught(comm.close)
    assert not (error and late_error), "the failure was raised twice"
    return error or late_error


def line_of(error, rank):
    return re.search(rf"^  ranks? [\d, ]*{rank}[\d, ]*: (.*)", str(error), re.MULTILINE)[1]


def test_arguments_that_differ(placement):
    def job(me):
        return [disagree(me, usual, odd) for usual, odd, *_ in DISAGREEMENTS]

    for errors in run(job, 3, placement=placement):
        for error, (usual, odd, *shown) in zip(errors, DISAGREEMENTS, strict=True):
            check(error, ccl.MismatchError, None, "call #2")
            assert 1 in error.ranks
            others = [r for r in (0, 2) if "test_mismatch.py" in line_of(error, r)]
            for rank, call, text in zip((others[0], 1), (usual, odd), shown, strict=True):
                assert text in line_of(error, rank)
                assert f"test_mismatch.py:{call.__code__.co_firstlineno}" in line_of(error, rank)


def test_every_collective_against_another(placement):
    calls = share_of(COLLECTIVES, placement)

    def odd(comm):
        comm.broadcast(ones(5), root=1)

    def job(me):
        return [disagree(me, call, odd) for call in calls.values()]

    for errors in run(job, 3, placement=placement):
        for error, name in zip(errors, calls, strict=True):
            check(
                error, ccl.MismatchError, None, f": {name.split()[0]}(", "1: broadcast(float32[5]"
            )


def test_no_rank_takes_anothers_data(placement):
    def job(me):
        comm, x = me.join(), np.full(4, me.rank, "i4" if me.rank == 1 else "f4")
        error = caught(comm.broadcast, x)
        caught(comm.close)
        return error, x

    error, x = run(job, 3, placement=placement)[1]
    check(error, ccl.MismatchError)
    assert x.tolist() == [1] * 4


def test_the_odd_rank_is_blamed_and_an_idle_one_learns_on_closing(placement):
    def job(me):
        comm = me.join()
        await_every_answer()
        if me.rank == 4:
            me.expect("failed")
            comm._core.life.abort.wait(60)
            return caught(comm.close)
        work = comm.all_reduce(ones(3 if me.rank == 2 else 4), async_op=True)
        error = caught(work.wait)
        me.post("failed")
        assert type(caught(comm.barrier)) is ccl.MismatchError
        assert comm.state == "failed"
        return error

    for error in run(job, 5, placement=placement):
        check(
            error, ccl.MismatchError, None, "rank 2: all_reduce(float32[3]", "4: not in this call"
        )
        assert 2 in error.ranks
        assert 4 not in error.ranks


def test_ragged_rows_that_are_not_those_expected(placement):
    def job(me):
        expected = [1, 1, 2] if me.rank == 1 else [1, 1, 1]

        def call(comm):
            comm.all_to_all(ones(3), send_counts=[1, 1, 1], recv_counts=expected)
            comm.barrier()

        return disagree(me, call, call)

    for error in run(job, 3, placement=placement):
        check(error, ccl.MismatchError, None, "recv_counts=[1, 1, 2]", "the rows that it expects")


def test_a_send_and_its_receive(placement):
    cases = [
        (ones(8), "float32[8]"),
        (ones(1 << 18), "float32[262144]"),
        (ones(9, "i4"), "int32[9]"),
    ]

    def job(me):
        errors = []
        for sent, _ in cases:
            comm, received = me.join(), np.zeros(9, "f4")
            if me.rank == 0:
                errors.append(caught(comm.send, sent, 1, tag=5) or caught(comm.barrier))
            else:
                errors.append(caught(comm.recv, received, 0, tag=5))
            assert not received.any()
            comm.close()
        return errors

    for errors in run(job, 2, placement=placement):
        for error, (_, shown) in zip(errors, cases, strict=True):
            check(
                error, ccl.MismatchError, [0, 1], f"0: send({shown}", "1: recv(float32[9]", "tag 5"
            )


def test_a_sender_that_has_closed_is_still_quoted(placement):
    def job(me):
        comm = me.join()
        if me.rank == 0:
            comm.send(ones(4), 1)
            comm.send(ones(4), 2)  # Alike but for its receiver, and later.
            return comm.close()
        if me.rank == 2:
            return wait_until(lambda: comm.error)
        wait_until(lambda: 0 in comm._core.parts.peers.left)
        return caught(comm.recv, np.zeros(4), 0)

    error = run(job, 3, placement=placement)[1]
    check(error, ccl.MismatchError, [0, 1], f"0: send(float32[4], dst=1), tag 0, at {__file__}")


@pytest.mark.parametrize("sends_object", [True, False])
def test_an_object_and_an_array_do_not_meet(placement, sends_object):
    def job(me):
        comm = me.join()
        if me.rank == 0:
            caught(comm.send_object if sends_object else comm.send, ones(4), 1)
            return wait_until(lambda: comm.error)
        return caught(comm.recv, ones(4), 0) if sends_object else caught(comm.recv_object, 0)

    for error in run(job, 2, placement=placement):
        check(error, ccl.MismatchError, [0, 1], "Meet send_object with recv_object")
