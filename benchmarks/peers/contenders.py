"""Installs each peer from PyPI into an environment of its own, and starts it on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from ccl.launch.cores import claim_cores

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ccl-benchmarks"
REPOSITORY = Path(__file__).resolve().parents[2]
TWO_HOSTS = Path(__file__).with_name("two_hosts.sh")
PACKAGES = {
    "Open MPI": ["openmpi", "mpi4py"],
    "MPICH": ["mpich", "mpi4py"],
    "Intel MPI": ["impi-rt", "mpi4py"],
    "Gloo": ["torch==2.13.0"],
}


def earlier_ccl(revision):
    """The contender for a commit of this repository. A branch would keep a stale environment."""
    command = ["git", "-C", REPOSITORY, "rev-parse", "--verify", "--short", revision]
    return f"ccl@{subprocess.check_output(command, text=True).strip()}"


def packages_of(peer):
    if peer.startswith("ccl@"):
        return [f"git+{REPOSITORY.as_uri()}{peer.removeprefix('ccl')}"]
    return PACKAGES[peer]


def install(peer):
    """The `bin` folder of the peer's environment."""
    home = CACHE / peer.lower().replace(" ", "-")
    if not (home / "complete").exists():
        print(f"installing {peer} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        packages = [*packages_of(peer), f"numpy=={np.__version__}"]
        subprocess.run([home / "bin/pip", "install", "--quiet", *packages], check=True)
        (home / "complete").touch()
    return home / "bin"


def command(contender, setting, script):
    """The command and the environment that run `script LIBRARY` on the contender's ranks."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("CCL_")}
    env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    nranks, tcp = setting.nranks, setting.tcp
    if setting.on_two_hosts:
        return _on_two_hosts(contender, script, env)
    if contender.startswith(("ccl", "bare")):
        env |= {"CCL_TRANSPORT": "tcp"} if tcp else {}
        # Only the first of several live jobs would be bound, so all bind themselves as it would be.
        with claim_cores(nranks) as cores:
            env["RANKS_CPUS"] = json.dumps(cores and [sorted(cpus) for cpus in cores])
        library = contender.partition("@")[0]
        launcher = [_python_of(contender), "-P", "-m", "ccl", "run", "--bind", "none"]
        if library == "ccl-mpi4py":  # The program that the MPIs run.
            library, launcher = "mpi", [*launcher, "--replace", "mpi4py"]
        return [*launcher, "-n", nranks, script, library], env

    folder = install(contender)
    env["PATH"] = f"{folder}:{env['PATH']}"
    if contender == "Gloo":
        env["GLOO_SOCKET_IFNAME"] = "lo"
        where = ["--master-addr", "127.0.0.1", "--master-port", _free_port()]
        return [folder / "torchrun", *where, "--nproc-per-node", nranks, script, "gloo"], env

    crowded = nranks > len(os.sched_getaffinity(0))
    flags = ["-localhost", "127.0.0.1"]
    if contender == "Open MPI":
        links = "self,tcp --mca btl_tcp_if_include lo" if tcp else "self,sm"
        flags = f"--mca pml ob1 --mca btl {links}".split() + ["--oversubscribe"] * crowded
    elif contender == "MPICH":
        env |= {"UCX_TLS": "sm,self", "FI_TCP_IFACE": "lo"}
    else:
        env["I_MPI_FABRICS"] = "shm"
        env |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"} if crowded else {}
    return [folder / "mpiexec", *flags, "-n", nranks, folder / "python", script, "mpi"], env


def _python_of(ours):
    return install(ours) / "python" if "@" in ours else sys.executable


def _on_two_hosts(contender, script, env):
    env["RANKS_CPUS"] = json.dumps([[cpu] for cpu in sorted(os.sched_getaffinity(0))])
    if contender.startswith("ccl"):
        return [TWO_HOSTS, "both", _python_of(contender), script, "ccl"], env
    folder = install(contender)
    env["PATH"] = f"{folder}:{env['PATH']}"
    flags = (
        "--host 10.0.0.1,10.0.0.2 --bind-to none --mca pml ob1 --mca btl self,tcp --mca osc rdma"
    )
    launcher = [folder / "mpiexec", "--prtemca", "plm_ssh_agent", TWO_HOSTS, *flags.split()]
    return [TWO_HOSTS, "near", *launcher, "-n", 2, folder / "python", script, "mpi"], env


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
