import contextlib
import logging

import pytest

from support.control import Rank, RemoteRank, start_all
from support.namespaces import Network


@pytest.fixture
def local(caplog):
    """Makes ranks in this process. An error that the control thread logs fails the test."""
    with contextlib.ExitStack() as cleanup:

        def make(*args, **options):
            rank = Rank(*args, **options)
            cleanup.callback(rank.close, 0)
            return rank

        yield make
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


@pytest.fixture
def remote():
    with contextlib.ExitStack() as cleanup:

        def make(*args, **options):
            rank = RemoteRank(*args, **options)
            cleanup.callback(rank.dispose)
            return rank

        yield make


@pytest.fixture(scope="module")
def shared_network():
    with Network(3) as network:
        yield network


@pytest.fixture
def network(shared_network):
    yield shared_network
    shared_network.heal()


@pytest.fixture(params=["unix", "tcp"])
def pair(request, remote):
    """Ranks 0 and 1, started, each in a process of its own."""
    hosts = request.getfixturevalue("network").hosts if request.param == "tcp" else [None] * 2
    return start_all(remote(0, hosts[0]), remote(1, hosts[1]))
