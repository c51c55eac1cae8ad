"""Plugins that come as installed packages."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

import ccl
from ccl.transports import register_transport
from ccl.transports.tcp import TcpTransport
from support.plugins import manuals_blocks
from support.ranks import run


def test_the_manuals_package_is_installed_and_each_kind_is_used(install, manuals_package, tmp_path):
    install(*manuals_package)
    log = tmp_path / "log"

    def job(comm):
        values = np.arange(100_000) * (comm.rank + 1)
        assert (comm.broadcast(values.copy(), 2) == 3 * np.arange(100_000)).all()
        assert (comm.all_reduce(values) == 6 * np.arange(100_000)).all()
        return comm.transport_to((comm.rank + 1) % 3)

    config = ccl.Config(transport="Plain", algorithm="relay", tuner="prefer-ring")
    env = {"CCL_DEBUG": "TRACE", "CCL_DEBUG_FILE": str(log)}
    assert ccl.spawn(job, 3, config=config, env=env, timeout=100) == ["plain"] * 3
    used = re.findall(r"rank \d: (\w+)\(.* by (\w+)", log.read_text())
    assert sorted(used) == [("all_reduce", "ring")] * 3 + [("broadcast", "relay")] * 3


@pytest.mark.slow
def test_pip_installs_the_manuals_package_and_it_keeps_the_contract(tmp_path, monkeypatch):
    if not all(map(importlib.util.find_spec, ["pip", "setuptools"])):
        pytest.skip("needs pip and setuptools")
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    (project / "my_plugin.py").write_text(manuals_blocks("python"))
    heading = '[project]\nname = "my-plugin"\nversion = "1"\n'
    (project / "pyproject.toml").write_text(heading + manuals_blocks("toml"))
    offline = "--no-index", "--no-build-isolation", "--no-cache-dir"
    subprocess.check_call([sys.executable, "-m", "pip", "install", *offline, "-t", site, project])
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    subprocess.check_call([sys.executable, "-m", "pytest", "-q", "my_plugin.py"], cwd=site)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", r"'mine' \(my_plugin:thing\) raised ModuleNotFoundError"),
        ("raise SystemExit(3)", "'mine' .* raised SystemExit"),
        ("thing = 3", "'mine' is 3, expected"),
        ("from ccl.transports import Transport as thing", "'mine' raised TypeError.*abstract"),
    ],
)
def test_a_transport_that_fails_to_load_is_named_and_harms_no_other(install, source, message):
    install(source, "[ccl.transports]\nmine = my_plugin:thing")
    with pytest.raises(ccl.ArgumentError, match=message):
        ccl.init(ccl.Config(transport="mine"))
    with pytest.raises(ccl.ArgumentError, match="expected one of mine, shm, tcp, zmq"):
        ccl.init(ccl.Config(transport="other"))
    ccl.init(ccl.Config(transport="zmq")).close()


def test_an_import_that_hangs_is_named(install):
    install(
        "import threading\ngate = threading.Event()\ngate.wait()", "[ccl.tuners]\nmine = my_plugin"
    )
    with pytest.raises(ccl.WaitTimeoutError, match=r"plugin 'mine' .* has not returned"):
        ccl.init(ccl.Config(tuner="mine", init_timeout=2))
    sys.modules["my_plugin"].gate.set()


def test_a_package_may_init_with_its_own_plugin_while_it_is_imported(install):
    source = (
        "import ccl\nfrom ccl.algorithms import Tuner\n"
        "comm = ccl.init(ccl.Config(tuner='mine', init_timeout=100))"
    )
    install(source, "[ccl.tuners]\nmine = my_plugin:Tuner")
    with importlib.import_module("my_plugin").comm as comm:
        assert comm.all_reduce(3) == 3


def test_a_name_that_two_packages_offer_is_refused(install):
    for package in "my_plugin", "my_rival":
        install("", f"[ccl.transports]\nmine = {package}:Thing", package)
    with pytest.raises(ccl.ArgumentError, match="as my_plugin:Thing and as my_rival:Thing"):
        ccl.init(ccl.Config(transport="mine"))


@pytest.mark.parametrize(
    ("name", "transport", "message"),
    [("SHM", TcpTransport, "built in"), ("a b;", TcpTransport, "name="), ("mine", int, "subclass")],
)
def test_bad_registrations(name, transport, message):
    with pytest.raises(ccl.ArgumentError, match=message):
        register_transport(name, transport)


def test_plugins_that_go_wrong_on_one_rank_are_named_on_all():
    def job(world):
        from ccl.algorithms import Tuner, algorithm, catalog, register_algorithm, register_tuner

        def tuner(name, odd_answer):
            def choose(self, collective, nbytes, costs_us):
                return (
                    None if collective != "all_reduce" else odd_answer() if world.rank else "ring"
                )

            register_tuner(name, type(name, (Tuner,), {"choose": choose}))
            return ccl.Config(tuner=name)

        borrowed = catalog.find("all_reduce", "ring" if world.rank else "tree", "test").build
        register_algorithm(algorithm("all_reduce", "twofaced")(borrowed))
        register_transport("lonely", TcpTransport)
        configs = {
            "fickle": tuner("fickle", lambda: "star"),
            "raising": tuner("raising", lambda: 1 / 0),
            "twofaced": ccl.Config(algorithm="twofaced"),
            "lonely": ccl.Config(transport="lonely" if world.rank else "tcp"),
        }
        kinds = {}
        for name, config in configs.items():
            with pytest.raises(ccl.Error, match=name) as caught:
                comm = world.split(0, config=config)
                comm.all_reduce(np.ones(10))
            kinds[name] = caught.type
            world.barrier()
        return kinds

    usual = dict.fromkeys(["fickle", "raising", "twofaced", "lonely"], ccl.MismatchError)
    assert run(job, 2) == [usual, usual | {"raising": ccl.ArgumentError}]
