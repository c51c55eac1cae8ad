import socket

import pytest

from ccl import ArgumentError, TransportError, get_unique_id
from ccl.bootstrap import address
from ccl.bootstrap.address import parse_address
from ccl.bootstrap.ids import id_from_comm_id
from ccl.bootstrap.interfaces import choose_ip, running_interfaces
from ccl.bootstrap.unique_id import fields_of, secret_of
from support.rendezvous import meet

NAMES = ["lo", "virbr0", "docker0", "eth10", "eth1", "ib0"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node-1.example", ("node-1.example", 0)),
        ("\ufeff Node1 : 80\r\n", ("node1", 80)),
        ("tcp://10.0.0.1:65535", ("10.0.0.1", 65535)),
        ("[FD00:0::1]:7", ("fd00::1", 7)),
        ("::1", ("::1", 0)),
    ],
)
def test_addresses_as_people_write_them(text, expected):
    assert parse_address(text, "address") == expected


@pytest.mark.parametrize("text", ["", ":80", "h:", "h:x", "h:65536", "[h]:1", "a b", "29500", 5])
def test_bad_addresses(text):
    with pytest.raises(ArgumentError, match=r"address=.*host:port"):
        get_unique_id(text)


@pytest.mark.parametrize("text", ["host", "host:0", "0.0.0.0:5"])
def test_comm_id_needs_a_host_and_a_port(monkeypatch, text):
    monkeypatch.setenv("CCL_COMM_ID", text)
    with pytest.raises(ArgumentError, match="CCL_COMM_ID"):
        get_unique_id()


def test_interfaces_are_preferred_in_nccls_order():
    left = {name: name for name in NAMES}
    order = [left.pop(choose_ip(left, None)) for _ in NAMES]
    assert order == ["ib0", "eth10", "eth1", "docker0", "lo", "virbr0"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("eth1", "eth10"),
        ("=eth1", "eth1"),
        ("ib, ETH", "eth10"),
        ("^lo,vir,docker,", "eth10"),
        ("^=lo,virbr", "virbr0"),
    ],
)
def test_ifname_syntax(wanted, expected):
    assert choose_ip({name: name for name in NAMES}, wanted) == expected


def test_an_unknown_interface_lists_the_real_ones(monkeypatch):
    assert running_interfaces()["lo"] == "127.0.0.1"
    monkeypatch.setenv("CCL_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(ArgumentError, match=r"nosuch0.*lo \(127.0.0.1\)"):
        get_unique_id()


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("IPv6 is off on this machine")
    assert meet(get_unique_id("[::1]"), 2)[1]["ip"] == "::1"


def test_default_ids_look_up_no_name(monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    monkeypatch.delattr(socket, "gethostbyname")
    assert meet(get_unique_id(), 2)[0]["ip"] == "127.0.0.1"


def test_a_name_that_does_not_resolve(monkeypatch):
    def fail(*arguments, **keywords):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(TransportError, match=r"cannot resolve.*'nowhere'"):
        get_unique_id("nowhere")


def test_a_name_too_long_for_an_id_is_resolved(monkeypatch):
    monkeypatch.setattr(address, "resolve", lambda given: given._replace(host="127.0.0.9"))
    uid = id_from_comm_id(f"{'pod.' * 30}local:9")
    assert fields_of(uid).host == "127.0.0.9"
    assert secret_of(uid) == secret_of(id_from_comm_id("short:9"))


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(TransportError) as caught:
        get_unique_id(f"127.0.0.1:{other.getsockname()[1]}")
    assert "choose another port" in str(caught.value)
