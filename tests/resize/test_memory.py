"""What a process keeps of the communicators that it has been through."""

import gc
import weakref

from ccl.bootstrap.control import router
from support.processes import wait_until
from support.threads import on_threads


def test_closed_parents_are_freed_and_only_the_latest_farewells_kept(monkeypatch):
    monkeypatch.setattr(router, "MAX_FAREWELLS", 4)

    def shrink_often(comm):
        children = []
        comm = comm.shrink()  # The first stays open, and remembers this latest child of its own.
        for _ in range(6):
            with comm:
                comm = comm.shrink()
            children.append(weakref.ref(comm._core))
        with comm:
            wait_until(lambda: gc.collect() >= 0 and not any(child() for child in children[:-1]))
            comm.barrier()
            routers = [each for each in gc.get_objects() if type(each) is router.Router]
            return min(len(each._farewells) for each in routers if each._farewells)

    assert on_threads(shrink_often, 2) == [4, 4]
