import importlib.metadata
import json
import os
import re
import resource

import pytest

from ccl import machine
from support.tools import command


def findings(*flags):
    result = command("doctor", "--json", *flags)
    return result, json.loads(result.out)["findings"]


def about(topic, found):
    return [
        (each["verdict"], each["text"], each["advice"]) for each in found if each["topic"] == topic
    ]


def test_a_sound_install_passes_and_each_transport_is_tried():
    result, found = findings()
    assert result.status == 0, found
    tried = {text.partition(":")[0]: verdict for verdict, text, _ in about("transport", found)}
    assert tried["shm"] == tried["tcp"] == "ok"
    topics = {each["topic"] for each in found}
    assert topics >= {"install", "kernels", "cores", "memory", "network", "files", "variables"}


def test_slips_are_named_and_no_secret_is_shown(monkeypatch):
    monkeypatch.setenv("CCL_TOKEN", "confidential-confidential")
    monkeypatch.setenv("CCL_TOKN", "confidential-too")
    monkeypatch.setenv("CCL_\x1b[2J", "1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("CCL_TIMEOUT", "50")
    result = command("doctor", "--quick")
    assert result.status == 0
    for expected in "Did you mean CCL_TOKEN?", "Set CCL_SOCKET_IFNAME", "CCL_TIMEOUT=50":
        assert expected in result.out
    assert "confidential" not in result.out + result.err and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("names", "verdicts"),
    [
        ([], ["ok"]),
        (["CCL_TIMOUT"], ["warn"]),
        (["NCCL_DEBUG"], ["warn"]),
        (["CCL_TIMOUT", "CCL_TIMEOUT"], ["warn", "ok"]),
    ],
)
def test_a_slip_is_not_followed_by_word_that_nothing_is_set(names, verdicts, monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith(("CCL_", "NCCL_"))]:
        monkeypatch.delenv(name)
    for name in names:
        monkeypatch.setenv(name, "50")
    _, found = findings("--quick")
    assert [verdict for verdict, _, _ in about("variables", found)] == verdicts


@pytest.mark.parametrize(
    ("name", "topic"),
    [
        ("CCL_TIMEOUT", "variables"),
        ("CCL_ALGORITHM", "variables"),
        ("CCL_SOCKET_IFNAME", "network"),
    ],
)
def test_a_bad_value_fails(monkeypatch, name, topic):
    monkeypatch.setenv(name, "nonsense")
    result, found = findings("--quick")
    ((verdict, text, _),) = about(topic, found)
    assert (result.status, verdict) == (1, "FAIL") and "nonsense" in text


def test_tight_limits_get_advice(monkeypatch):
    monkeypatch.setattr(machine, "quota_cores", lambda: 0.5)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        _, found = findings("--quick")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert f"ulimit -n {limits[1]}" in about("files", found)[0][2]
    assert "Raise the quota" in about("cores", found)[0][2]


def test_every_dependency_is_shown_with_its_version():
    required = [line for line in importlib.metadata.requires("ccl") if "extra ==" not in line]
    ((_, text, _),) = about("install", findings("--quick")[1])
    assert required
    for name in (re.match(r"[\w-]+", line)[0] for line in required):
        assert f"{name} {importlib.metadata.version(name)}" in text
