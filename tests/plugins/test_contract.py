"""Our three transports keep the contract that we ask of others."""

from ccl import testing


class TestShm(testing.TransportContract):
    transport = "shm"


class TestTcp(testing.TransportContract):
    transport = "tcp"


class TestZmq(testing.StreamContract):
    transport = "zmq"
