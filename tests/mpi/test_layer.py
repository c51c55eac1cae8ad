"""`ccl.MPI` against numpy and Python's own arithmetic, where MPI's rules are not ccl's."""

import functools
import operator
import pickle

import numpy as np
import pytest

import ccl
from support.faults import find_deadlocks_soon
from support.processes import wait_until
from support.ranks import PLACEMENTS, run, values


def world():
    """Importing it joins the job, so only ranks do."""
    from ccl import MPI

    return MPI, MPI.COMM_WORLD


def buffers_pair_in_memory_order(MPI, comm):
    sent = np.asfortranarray(values(0, (3, 4)))
    x = sent.copy("F") if comm.rank == 0 else np.zeros((2, 6), np.float32)
    comm.Bcast(x)
    assert np.array_equal(x.ravel("K"), sent.ravel("K"))
    raw = bytearray(sent.nbytes)
    comm.Sendrecv(sent, (comm.rank + 1) % 3, 0, raw, (comm.rank - 1) % 3)
    assert raw == sent.tobytes("F")
    with pytest.raises(BufferError, match="contiguous"):
        comm.Send(sent[::2], 0)


def counts_and_displacements(MPI, comm):
    counts, displs = [2, 0, 3], [5, 9, 1]
    mine, wanted = values(comm.rank, counts[comm.rank]), np.full(10, -1, np.float32)
    for rank in range(3):
        wanted[displs[rank] :][: counts[rank]] = values(rank, counts[rank])
    gathered, everywhere = np.full((2, 10), -1, np.float32)
    comm.Gatherv(mine, [gathered, counts, displs, MPI.FLOAT] if comm.rank == 1 else None, root=1)
    comm.Allgatherv(mine, [everywhere, (counts, displs)])
    assert np.array_equal(everywhere, wanted) and np.array_equal(gathered, wanted) == (
        comm.rank == 1
    )
    share = np.zeros_like(mine)
    comm.Scatterv([wanted, counts, displs, MPI.FLOAT] if comm.rank == 2 else None, share, root=2)
    assert np.array_equal(share, mine)
    table = np.array([[1, 2, 0], [3, 1, 2], [0, 4, 1]])
    sent = [np.split(values(r, table[r].sum()), table[r].cumsum()) for r in range(3)]
    for n_spare in 0, 2:
        out = np.zeros(table[:, comm.rank].sum() + n_spare, np.float32)
        comm.Alltoallv(
            [np.concatenate(sent[comm.rank]), table[comm.rank]], [out, table.T[comm.rank]]
        )
        assert out.tolist() == [*np.concatenate([each[comm.rank] for each in sent]), *[0] * n_spare]


def short_and_long_messages(MPI, comm):
    for length in 5, 100_000:
        x, status = values(0, length), MPI.Status()
        if comm.rank == 0:
            for tag in 7, 8, 9:
                comm.Send(x, 1, tag)
        elif comm.rank == 1:
            with pytest.raises(MPI.Exception, match=rf"got {x.nbytes} bytes.*test_layer") as caught:
                comm.Recv(np.zeros(length - 1, np.float32), 0)
            assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
            with pytest.raises(MPI.Exception, match="ERR_TRUNCATE"):
                comm.Irecv(np.zeros(1, np.float32), 0).Wait()
            comm.Irecv(room := np.full(length + 2, -1, np.float32)).Wait(status)
            assert (status.source, status.tag, status.Get_count(MPI.FLOAT)) == (0, 9, length)
            assert room.tolist() == [*x, -1, -1]


def operands_keep_their_order(MPI, comm):
    def multiply(left, right, datatype):
        a, b = (np.frombuffer(each, np.int64).reshape(2, 2) for each in (left, right))
        b[:] = a @ b

    terms = [values(rank, (2, 2), np.int64) % 10 for rank in range(3)]
    op, out = MPI.Op.Create(multiply), np.zeros((2, 2), np.int64)
    comm.Allreduce(terms[comm.rank], out, op)
    assert np.array_equal(out, terms[0] @ terms[1] @ terms[2])
    comm.Scan(terms[comm.rank], out, op)
    assert np.array_equal(out, functools.reduce(operator.matmul, terms[: comm.rank + 1]))
    assert comm.allreduce("abc"[comm.rank]) == "abc"
    comm.Allreduce(np.array([1 << comm.rank, comm.rank]), out[0], MPI.LAND)
    assert out[0].tolist() == [1, 0]


def objects_have_pythons_arithmetic(MPI, comm):
    assert comm.allreduce(True) == 3
    assert comm.allreduce(2**62) == 3 * 2**62
    assert comm.allreduce(0.5 if comm.rank else 1) == 2.0
    assert comm.allreduce((-comm.rank % 2, comm.rank), MPI.MINLOC) == (0, 0)
    assert comm.exscan([comm.rank]) == ([*range(comm.rank)] or None)
    large = [values(rank, 5000) for rank in range(3)]
    assert np.array_equal(comm.allreduce(large[comm.rank]), sum(large))
    assert np.array_equal(comm.allreduce(large[0] if comm.rank else 1), 2 * large[0] + 1)
    numbers = [0, -1, 2**31 - 1, -(2**31), 2**31, 2**70, -0.0, 1e-310, float("inf"), True]
    assert [repr(comm.bcast(number)) for number in numbers] == [*map(repr, numbers)]


def isend_takes_a_snapshot(MPI, comm):
    obj = {"x": values(comm.rank, 100_000)}
    request = comm.isend(obj, (comm.rank + 1) % 3)
    obj["x"][:] = 0
    comm.Barrier()
    assert np.array_equal(comm.irecv().wait()["x"], values((comm.rank - 1) % 3, 100_000))
    request.wait()
    with pytest.raises((pickle.PicklingError, AttributeError)):
        comm.send(lambda: 0, 0)


def derived_datatypes(MPI, comm):
    before, after = (comm.rank - 1) % 3, (comm.rank + 1) % 3
    cube, theirs = values(comm.rank, (4, 5, 6)), values(before, (4, 5, 6))
    face = MPI.FLOAT.Create_subarray([4, 5, 6], [2, 5, 3], [1, 0, 2]).Commit()
    picks = MPI.FLOAT.Create_indexed([10, 15, 5], [100, 3, 50]).Commit()
    out, wanted = np.zeros((2, 120), np.float32)
    comm.Sendrecv([cube, 1, face], after, 0, [out, 1, picks], before)
    wanted[np.r_[100:110, 3:18, 50:55]] = theirs[1:3, :, 2:5].ravel()
    assert np.array_equal(out, wanted)
    column = MPI.FLOAT.Create_vector(4, 1, 3).Create_resized(0, 4).Commit()
    comm.Allgather(values(comm.rank, 4), [matrix := np.zeros((4, 3), np.float32), 1, column])
    assert np.array_equal(matrix.T, [values(rank, 4) for rank in range(3)])
    with pytest.raises(ValueError, match="of a buffer that has 16"):
        comm.Send([np.zeros(4, np.float32), 1, face], after)


def a_probed_message_is_kept_for_its_prober(MPI, comm):
    if comm.rank:
        comm.send(("first", comm.rank), 0, tag=comm.rank)
        comm.send(("second", comm.rank), 0, tag=comm.rank)
        return
    for source in 1, 2:
        message = comm.mprobe(source, status=(status := MPI.Status()))
        assert comm.recv(source=source) == ("second", source) and status.tag == source
        assert message.recv() == ("first", source)
    assert not comm.iprobe()


def communicators(MPI, comm):
    half = comm.Split(comm.rank % 2, -comm.rank)
    assert half.allgather(comm.rank) == ([1] if comm.rank == 1 else [2, 0])
    bridge = half.Create_intercomm(0, comm, 2 if comm.rank == 1 else 1)
    assert bridge.allgather(comm.rank) == ([2, 0] if comm.rank == 1 else [1])
    grid = comm.Create_cart([3], [False])
    source, dest = grid.Shift(0, 1)
    assert grid.sendrecv(comm.rank, dest, source=source) == (comm.rank - 1 if comm.rank else None)
    request = grid.irecv(source=source)  # It outlives `Free`.
    grid.send("late", dest)
    for each in half, bridge, grid:
        each.Free()
    assert request.wait() == ("late" if comm.rank else None)
    with pytest.raises(MPI.Exception, match="freed"):
        half.Barrier()


def refusals(MPI, comm):
    for call, feature in [
        (lambda: comm.Spawn("python"), "Spawn"),
        (lambda: MPI.File.Open(comm, "file"), "files"),
        (lambda: MPI.Get_abi_info, "Get_abi_info"),
        (comm.py2f, "no MPI library is loaded"),
    ]:
        with pytest.raises(NotImplementedError, match=feature):
            call()
    with pytest.raises(MPI.Exception, match=r"ERR_RANK.*dest=7") as caught:
        comm.send(0, 7)
    assert isinstance(caught.value, ccl.ArgumentError)


CHECKS = [
    buffers_pair_in_memory_order,
    counts_and_displacements,
    short_and_long_messages,
    operands_keep_their_order,
    objects_have_pythons_arithmetic,
    isend_takes_a_snapshot,
    derived_datatypes,
    a_probed_message_is_kept_for_its_prober,
    communicators,
    refusals,
]


def check_all(_):
    MPI, comm = world()
    for check in CHECKS:
        check(MPI, comm)
        comm.Barrier()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_mpis_rules(placement):
    run(check_all, 3, placement=placement)


def failure_of(_, program):
    MPI, comm = world()
    try:
        program(MPI, comm)
    except MPI.Exception as error:
        return error.Get_error_class(), "\n".join([str(error), *getattr(error, "__notes__", ())])
    return None


def both_receive(MPI, comm):
    comm.recv(source=1 - comm.rank)


def both_receive_from_any(MPI, comm):
    comm.Recv(np.zeros(1))


def both_wait_for_any(MPI, comm):
    MPI.Request.Waitany([comm.irecv(source=1 - comm.rank, tag=tag) for tag in (1, 2)])


def both_send_much(MPI, comm):
    comm.Send(np.zeros(1 << 20), 1 - comm.rank)


@pytest.mark.parametrize(
    "program", [both_receive, both_receive_from_any, both_wait_for_any, both_send_much]
)
def test_a_deadlock_fails_with_no_timeout(program):
    line = f"test_layer.py:{program.__code__.co_firstlineno + 1}"
    for _, text in run(lambda comm: find_deadlocks_soon() or failure_of(comm, program), 2):
        assert "This is a deadlock." in text and line in text


def test_a_mismatch_is_in_mpis_words():
    def program(MPI, comm):
        comm.Bcast(np.zeros(4)) if comm.rank else comm.Allreduce(MPI.IN_PLACE, np.zeros(4))

    for _, text in run(failure_of, 2, program):
        assert "ERR_NOT_SAME" in text and "Bcast(" in text and "Allreduce(" in text


@pytest.mark.parametrize("wait", ["Waitall", "Waitany"])
def test_waiting_for_a_rank_that_has_ended(wait):
    def program(MPI, comm):
        if comm.rank:
            return MPI.Finalize()
        return getattr(MPI.Request, wait)([comm.irecv(source=1, tag=tag) for tag in (1, 2)])

    (_, text), _ = run(failure_of, 2, program)
    assert "ERR_PROC_FAILED" in text and "rank 1" in text and "recv(source=1)" in text


def test_a_receive_may_outlast_its_sender():
    def program(MPI, comm):
        if comm.rank == 1:
            return MPI.Finalize()
        if comm.rank == 2:
            with pytest.raises(MPI.Exception, match="ERR_PROC_FAILED"):
                comm.Create_group(comm.group.Incl([1, 2])).recv(source=0)
            # Rank 0 has now had as long to give up on rank 1.
            return comm.send("last", 0)
        requests = [comm.irecv(source=1), comm.irecv(source=2)]
        assert MPI.Request.waitany(requests) == (1, "last")
        requests[0].Cancel()
        requests[0].Wait(status := MPI.Status())
        return None if status.Is_cancelled() else pytest.fail("it was not cancelled")

    assert run(failure_of, 3, program) == [None] * 3


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_a_short_send_may_outlast_its_receiver(placement):
    def program(MPI, comm):
        comm.Barrier()
        if comm.rank:
            return MPI.Finalize()
        wait_until(lambda: comm._calls._core.parts.peers.left)
        comm.send("stop", 1)
        return comm.Send(np.zeros(1 << 20), 1)

    (_, text), _ = run(failure_of, 2, program, placement=placement)
    assert "ERR_PROC_FAILED" in text and "Send(8388608 bytes" in text


def test_requests_keep_what_they_were_given():
    def program(MPI, comm):
        peer, x, out = 1 - comm.rank, values(comm.rank, 6), np.zeros((3, 6), np.float32)
        picks = MPI.FLOAT.Create_indexed([1, 2], [0, 3]).Commit()
        comm.Irecv([out[0], 1, picks], peer).Free()
        comm.Send(x[:3], peer)
        wait_until(lambda: np.array_equal(out[0, [0, 3, 4]], values(peer, 6)[:3]))
        spec, requests = [None, 1, picks], []
        for spec[0] in out[1], out[2]:
            requests += [comm.Recv_init(spec, peer), comm.Send_init(x[:3], peer)]
        picks.Free()
        requests.append(
            comm.Allreduce_init([MPI.IN_PLACE, MPI.FLOAT], x[3:], MPI.MAX, MPI.INFO_NULL)
        )
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        assert (out == out[0]).all()
        assert np.array_equal(x[3:], np.maximum(values(0, 6), values(1, 6))[3:])

    assert run(failure_of, 2, program) == [None] * 2


def test_details_that_programs_rely_on():
    def program(MPI, comm):
        comm.Send(np.zeros(2), 1 - comm.rank, 5)
        with pytest.raises(MPI.Exception, match="ERR_TRUNCATE"):
            comm.Recv(np.zeros(1), status=(status := MPI.Status()))
        assert (status.source, status.tag) == (1 - comm.rank, 5)
        with pytest.raises(MPI.Exception, match="ERR_TRUNCATE"):
            comm.Sendrecv(np.zeros(2), 1 - comm.rank, 6, np.zeros(1), status=status)
        assert (status.source, status.tag, status.error) == (1 - comm.rank, 6, MPI.ERR_TRUNCATE)
        assert comm.allreduce(np.ones((40, 40), order="F")).flags.f_contiguous
        assert (MPI.CHAR.typechar, MPI.CHAR.typestr) == ("c", "S1")
        with pytest.raises(MPI.Exception, match="ERR_OP"):
            comm.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.BAND)
        twin = comm.Dup()
        twin.Reduce(np.zeros(1), np.zeros(1), MPI.Op.Create(print), root=comm.rank)
        twin.Barrier()

    for _, text in run(failure_of, 2, program):
        assert "ERR_NOT_SAME" in text and "world ranks [0, 1]" in text
