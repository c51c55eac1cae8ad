import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccl import ArgumentError, TransportError, get_unique_id
from ccl.bootstrap.tokens import read_token, token_path
from support.rendezvous import meet


@pytest.fixture(autouse=True)
def own_config_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_racing_first_uses_make_one_private_token():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: read_token(), range(8)))) == 1
    assert list(token_path().parent.iterdir()) == [token_path()]
    assert token_path().stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_token_equals_a_typed_one(monkeypatch, encoding):
    read_token()
    token_path().write_bytes("s\u00e9same\r\n".encode(encoding))
    saved = read_token()
    monkeypatch.setenv("CCL_TOKEN", " s\u00e9same ")
    assert saved == read_token() == "s\u00e9same".encode()


def test_bad_token_files(monkeypatch):
    read_token()
    token_path().write_text("\n")
    with pytest.raises(ArgumentError, match="delete it"):
        read_token()
    token_path().chmod(0o644)
    with pytest.raises(ArgumentError, match="chmod 600"):
        read_token()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(token_path()))
    with pytest.raises(ArgumentError, match="set CCL_TOKEN"):
        read_token()


def test_ccl_root_serves_those_who_have_its_token(monkeypatch):
    command = [sys.executable, "-P", "-m", "ccl", "root"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = process.stdout.readline()
            server = banner.split()[4]
            assert read_token().decode() not in banner
            for nranks in (3, 1):
                meet(get_unique_id(server=server), nranks)
            with pytest.raises(ArgumentError, match="only one"):
                get_unique_id("127.0.0.1", server=server)
            monkeypatch.setenv("CCL_TOKEN", "another")
            with pytest.raises(TransportError, match="same CCL_TOKEN"):
                get_unique_id(server=server)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    with pytest.raises(TransportError, match="nothing listens"):
        get_unique_id(server=server)
