"""What a newcomer sees after a mistake: their own frames, their rank, and what to write."""

import abc
import asyncio
import dis
import inspect
import logging
import re
import sys
import threading
import traceback
import types
import typing

import numpy as np
import pytest

import ccl
from ccl.comm.calls import hints, hooks
from support import faults, launching
from support.threads import on_threads

x, out = np.ones(4), np.zeros(4)


def raised(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def check_tidy(error, rank):
    """One traceback, with at most two frames that are not this file's, and the rank once."""
    text = "".join(traceback.format_exception(error))
    files = re.findall(r'File "(.*)", line', text)
    assert __file__ in files and len(files) - files.count(__file__) <= 2, text
    assert "another exception" not in text and text.count("Traceback (most") == 1, text
    if rank is not None:
        heading = "\n".join([str(error).partition("\n")[0], *getattr(error, "__notes__", ())])
        ranks = re.findall(r"[Rr]ank (\d+)", heading)
        assert ranks[0] == str(rank) and ranks.count(str(rank)) == 1, text


def in_group(action):
    with ccl.group():
        action()


async def await_work(work):
    await work


@pytest.fixture(params=["untraced", "traced"])
def tracing(request, monkeypatch, tmp_path):
    if request.param == "traced":
        monkeypatch.setenv("CCL_TRACE", str(tmp_path))


@pytest.mark.usefixtures("tracing")
def test_bad_arguments_and_use_after_close():
    def job(comm):
        window, work = comm.window(4, int), comm.barrier(async_op=True)
        work.wait()
        tensor = ccl.npu.ones(2, device=comm.device + 1)
        for mistake in [
            lambda: comm.all_reduce(x, "mean"),
            lambda: comm.all_reduce(tensor),
            lambda: comm.all_gather(out, x),
            lambda: comm.all_gather(x, counts=[1]),
            lambda: comm.send(x, 7),
            lambda: comm.send_object(threading.Lock(), 0),
            lambda: comm.probe(timeout=-1),
            lambda: comm.transport_to(7),
            lambda: comm.wait_ready(-1),
            lambda: comm.split([]),
            lambda: comm.subgroup([7]),
            lambda: comm.shrink([7]),
            lambda: comm.grow(0),
            lambda: comm.window(-1, int),
            lambda: window.put(x, 0),
            lambda: window.view(7),
            lambda: work.wait(-1),
            lambda: ccl.wait_all([work], -1),
            lambda: ccl.wait_any([work], -1),
            lambda: in_group(work.wait),
            lambda: in_group(window.fence),
            lambda: in_group(window.close),
            lambda: in_group(lambda: comm.send(x, 7)),
        ]:
            check_tidy(raised(mistake), comm.rank)
        window.close()
        comm.close()
        for mistake in comm.barrier, window.fence, comm.probe, lambda: comm.split(0):
            check_tidy(raised(mistake), comm.rank)

    on_threads(job, 2)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ccl.Config(timeout=-1),
        lambda: ccl.init(ccl.Config(algorithm="none such")),
        lambda: ccl.comm_init_rank(2, "no id", 0),
        lambda: ccl.comm_init_all([0, 0]),
        lambda: ccl.get_unique_id(3),
        lambda: ccl.zeros(-1),
    ],
)
def test_mistakes_before_there_is_a_rank(mistake):
    check_tidy(raised(mistake), None)


@pytest.mark.usefixtures("tracing")
@pytest.mark.parametrize(
    "make",
    [
        lambda comm, x: comm.all_reduce(x),
        lambda comm, x: comm.all_reduce(x, async_op=True).wait(),
        lambda comm, x: ccl.wait_all([comm.all_reduce(x, async_op=True)]),
        lambda comm, x: in_group(lambda: comm.all_reduce(x)),
        lambda comm, x: comm.window((2, len(x)), int),
    ],
)
def test_a_mismatch_and_the_calls_after_it(make):
    def job(comm):
        for action in lambda: make(comm, np.ones(3 + comm.rank)), comm.barrier:
            error = raised(action)
            assert isinstance(error, ccl.MismatchError)
            check_tidy(error, comm.rank)

    on_threads(job, 2)


def test_an_awaited_failure_has_one_frame_of_ours():
    with ccl.init() as comm:
        work = comm.recv(out, 0, async_op=True)
        comm.abort()
        error = raised(lambda: asyncio.run(await_work(work)))
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)][-2:] == [
        "await_work",
        "__await__",
    ]


@pytest.mark.parametrize("cause", ["death", "departure", "timeout", "abort"])
def test_a_peers_failure(cause):
    def job(me):
        comm = me.join()
        if me.rank == 0:
            {"death": faults.die, "departure": comm.close, "abort": comm.abort}.get(cause, int)()
            return me.expect("done")
        try:
            check_tidy(raised(lambda: comm.barrier(timeout=0.3 if cause == "timeout" else 60)), 1)
        finally:
            me.post("done")
        return type(comm.error)

    kinds = {"timeout": ccl.WaitTimeoutError, "abort": ccl.AbortedError}
    assert faults.run(job, 2)[1] is kinds.get(cause, ccl.RankLostError)


def test_the_users_own_frames_and_exceptions_stay():
    class Awkward:
        def __reduce__(self):
            raise KeyError("mine")

    with ccl.init() as comm:
        error = raised(lambda: comm.all_gather_object(Awkward()))
        assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "__reduce__"
        try:
            raise KeyError("earlier")
        except KeyError as earlier:
            assert raised(lambda: comm.send(x, 7)).__context__ is earlier


@pytest.mark.usefixtures("tracing")
def test_a_bug_of_ours_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("ccl.comm.calls.checks.checked_int", None)
    with ccl.init() as comm:
        error = raised(lambda: comm.send(x, 7))
    assert traceback.extract_tb(error.__traceback__)[-1].name == hooks.checked_peer.__name__


def test_the_debug_level_keeps_all_frames(caplog):
    with ccl.init() as comm, caplog.at_level(logging.DEBUG, "ccl"):
        error = raised(lambda: comm.send(x, 7))
    assert traceback.extract_tb(error.__traceback__)[-1].name == "checked_peer"


def test_what_the_launchers_print(tmp_path):
    program = "import ccl\nwith ccl.init() as comm:\n    comm.barrier(timeout=-1)\n"
    script = launching.write_script(tmp_path, program)
    printed = launching.run(*launching.CCL_RUN, "-n", 1, script).err
    assert set(re.findall(r'File "(.*)", line', printed)) == {str(script)}
    assert "ArgumentError: rank 0: barrier: timeout=-1" in printed
    error = raised(lambda: ccl.spawn(lambda comm: comm.send(np.ones(1), 7), 1, timeout=100))
    assert re.findall(r'File "(.*)", line', str(error.__cause__)) == [__file__]


def test_a_mistake_on_a_device_shows_few_of_our_frames():
    ones = ccl.npu.ones(2)
    for mistake in (
        lambda: ones + ccl.npu.ones(3),
        lambda: ones.view(3),
        lambda: ccl.npu.zeros(2, device=99),
        lambda: ccl.npu.Stream(device=99),
    ):
        frames = traceback.extract_tb(raised(mistake).__traceback__)
        assert sum(frame.filename != __file__ for frame in frames) <= 1


# ---- Hints ----


@pytest.mark.parametrize("base", [abc.ABC, typing.Protocol])
def test_hints_leave_a_subclass_free_to_have_other_bases(base):
    class Adapter(base):
        def Get_rank(self):
            return self.rank

    class Adapted(ccl.Communicator, Adapter):
        __slots__ = ()

    with ccl.init() as comm:
        assert Adapted.Get_rank(comm) == 0


@pytest.mark.usefixtures("tracing")
def test_a_foreign_name_gets_a_hint_and_is_no_attribute():
    with ccl.init() as comm, comm.window(1, int) as window:
        work = comm.barrier(async_op=True)
        for owner, name, remedy in [
            (comm, "Get_rank", "comm.rank"),
            (comm, "get_world_size", "comm.size"),
            (comm, "bcast", "comm.broadcast_object(obj, root)"),
            (comm, "Allreduce", "comm.all_reduce(x)"),
            (comm, "Ibarrier", "comm.barrier(async_op=True)"),
            (comm, "reduce_object", "comm.all_gather_object(obj) and combine"),
            (comm, "isend", "comm.send(x, dst, async_op=True)"),
            (comm, "all_gather_into_tensor", "comm.all_gather(x, out=out)"),
            (work, "Wait", "work.wait()"),
            (work, "is_completed", "work.done()"),
            (window, "Fence", "window.fence()"),
        ]:
            with pytest.raises(AttributeError, match=re.escape(f"{name!r}; write {remedy}")):
                getattr(owner, name)
            assert name not in dir(owner) + dir(type(owner)) and not hasattr(type(owner), name)


def test_every_hint_names_what_there_is():
    owners = {"comm": ccl.Communicator, "work": ccl.Work, "window": ccl.Window, "ccl": ccl}
    for remedy in hints._COMMUNICATOR_NAMES | hints._WORK_NAMES | hints._WINDOW_NAMES:
        for owner, name, arguments in re.findall(r"(?<![.\w])(\w+)\.(\w+)(\(.*?\))?", remedy):
            member = getattr(owners[owner], name)
            for keyword in re.findall(r"(\w+)=", arguments):
                assert keyword in inspect.signature(member).parameters, remedy


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda c: c.all_reduce(x, out), ccl.ArgumentError, "comm.all_reduce(x, out=out)"),
        (lambda c: c.all_reduce(x, out, "max"), TypeError, "comm.all_reduce(x, out=out)"),
        (lambda c: c.all_gather(out, x), TypeError, "comm.all_gather(x, out=out)"),
        (lambda c: c.all_to_all(out, x), TypeError, "comm.all_to_all(x, out=out)"),
        (lambda c: c.gather(x, [out]), ccl.ArgumentError, "comm.gather(x, out=out)"),
        (lambda c: c.scatter(x, out), ccl.ArgumentError, "comm.scatter(x, out=out)"),
        (lambda c: c.broadcast(x, out), ccl.ArgumentError, "it overwrites x"),
        (lambda c: c.reduce(x, 0), ccl.ArgumentError, "comm.reduce(x, root=0)"),
        (lambda c: c.all_gather_object([], 3), TypeError, "result = comm.all_gather_object(obj)"),
        (lambda c: c.send(x, dest=0), TypeError, "write dst="),
        (lambda c: c.broadcast(x, src=0), TypeError, "write root="),
        (lambda c: c.recv(src=0), TypeError, "by recv_array or recv_object"),
        (lambda c: c.all_gather(x, out=[out]), ccl.ArgumentError, "as from np.stack"),
        (lambda c: c.reduce_scatter((x, x)), ccl.ArgumentError, "x is a tuple of arrays"),
        (lambda c: c.split(0, config=ccl.Config(algorithm="scan=ring")), ValueError, "a colon"),
        (lambda c: c.send(x, 0, 5), TypeError, "by name: tag="),
        (lambda c: c.barrier(group=None), TypeError, "comm.subgroup(ranks).barrier("),
    ],
)
def test_an_argument_in_a_foreign_place_gets_a_hint(mistake, kind, remedy):
    with ccl.init() as comm, pytest.raises(kind, match=re.escape(remedy)):
        mistake(comm)


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer stops specialisation")
def test_hints_leave_method_calls_specialised():
    def lookups(comm, work):
        def calls():
            comm.barrier()
            work.done()

        own = types.FunctionType(calls.__code__.replace(), {}, closure=calls.__closure__)
        for _ in range(100):
            own()
        instructions = dis.get_instructions(own, adaptive=True)
        return [each.opname for each in instructions if each.argval in ("barrier", "done")]

    with ccl.init() as comm:
        names = lookups(comm, comm.barrier(async_op=True))
    assert re.fullmatch(r"LOAD_(ATTR_)?METHOD_NO_DICT", names[1]), names
    if sys.version_info < (3, 12):  # Later ones do so for fewer kinds of instance dict.
        assert re.fullmatch(r"LOAD_METHOD_WITH_(DICT|VALUES)", names[0]), names
    assert not hasattr(ccl.Communicator, "__getattr__")


# ---- Ragged calls ----


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (
            lambda c, x: c.all_to_all(x, send_counts=[1, 2]),
            "all_to_all(float64[3, 5], send_counts=[1, 2])",
        ),
        (
            lambda c, x: c.all_to_all(x, send_counts=[1, 2], recv_counts=[1 + c.rank] * 2),
            "all_to_all(float64[3, 5], send_counts=[1, 2], recv_counts=[2, 2])",
        ),
        (lambda c, x: c.all_gather(x, counts="auto"), "all_gather(float64[3, 5], counts='auto')"),
        (
            lambda c, x: c.all_gather(x[: 1 + c.rank], counts=[1, 2]),
            "all_gather(float64[2, 5], counts=[1, 2])",
        ),
        (lambda c, x: c.gather(x, counts="auto"), "gather(float64[3, 5], root=0, counts='auto')"),
        (
            lambda c, x: c.reduce_scatter(x, counts=[1, 2]),
            "reduce_scatter(float64[3, 5], op=sum, counts=[1, 2])",
        ),
    ],
)
def test_rows_of_different_shapes(make, shown):
    def job(comm):
        with pytest.raises(ccl.MismatchError) as caught:
            make(comm, np.ones((3, 4 + comm.rank)))
        assert f"rank 1: {shown}" in str(caught.value)
        assert "rows differ in shape: x.shape[1:] is (4,) on rank 0 and (5,) on rank 1" in str(
            caught.value
        )

    on_threads(job, 2)


def test_rows_that_differ_only_in_number_are_not_blamed():
    def job(comm):
        x = np.ones((1 + comm.rank, 4), ["f4", "f8"][comm.rank])
        with pytest.raises(ccl.MismatchError, match="with like arguments"):
            comm.all_gather(x, counts="auto")

    on_threads(job, 2)


def test_a_ragged_scatter_into_rows_of_another_shape():
    def job(comm):
        with pytest.raises(ccl.MismatchError, match=r"\(2, 5\).*expected 8.*shape of a row"):
            comm.scatter(
                np.ones((3, 4)), counts=[1, 2], out=np.ones((1 + comm.rank, 4 + comm.rank))
            )
            comm.barrier()

    on_threads(job, 2)


def test_a_mismatch_shows_each_ranks_call_once():
    def job(comm):
        error = raised(lambda: comm.all_reduce(np.ones(3 + comm.rank)))
        text = "".join(traceback.format_exception_only(error))
        assert text.count(f"float64[{3 + comm.rank}]") == 1

    on_threads(job, 2)


def test_the_module_has_hints_too():
    for name, remedy in [("COMM_WORLD", "ccl.init()"), ("ReduceOp", 'op="sum"')]:
        with pytest.raises(AttributeError, match=re.escape(remedy)):
            getattr(ccl, name)


def test_a_gather_of_unequal_lengths_points_to_counts():
    def job(comm):
        assert 'counts="auto"' in str(raised(lambda: comm.all_gather(np.ones(1 + comm.rank))))

    on_threads(job, 2)


@pytest.mark.parametrize("src", [1, ccl.ANY])
def test_a_receive_whose_sender_has_left_points_to_its_tag(src):
    def job(comm):
        if comm.rank:
            comm.send_object("result", 0, tag=2)
            comm.close()
        else:
            assert "check the tags: rank 1 made send_object" in str(
                raised(lambda: comm.recv_object(src))
            )

    on_threads(job, 2)


def test_slips_in_a_schedule_say_what_is_expected():
    from ccl.algorithms import Buffer, Recv, Schedule, Span, Topology, algorithm, check

    step = Recv(1, Span(Buffer.SCRATCH, 0))
    with pytest.raises(TypeError, match="a list of lists of steps"):
        Schedule([step])
    undeclared = algorithm("all_reduce", "undeclared")(lambda rank, topology: Schedule([[step]]))
    with pytest.raises(ccl.ArgumentError, match="declare it with"):
        check(undeclared, Topology("aa"))
    for slip in lambda: Topology(4), lambda: check(undeclared, 4):
        with pytest.raises(ccl.ArgumentError, match="'aaaa'"):
            slip()
