"""One script, unchanged, under other people's launchers. `pip install ".[test-all]"` has most."""

import contextlib
import importlib.util
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile

import pytest

from support.launching import CCL_RUN, run, run_together, started, unused_port, write_script
from support.namespaces import Network
from support.processes import wait_until

JOB = """
import os, ccl
with ccl.init() as comm:
    total = comm.all_reduce(comm.rank + 1)
    if comm.rank == 1 and os.getenv("FAIL_AT") == os.getenv("TORCHELASTIC_RESTART_COUNT", ""):
        os.write(2, b"failing on purpose")
        os._exit(1)
    with ccl.init() as again:
        line = f"rank {again.rank} of {again.size}: {total} by {comm.transport_to(1 - comm.rank)}"
os.write(1, f"{line}\\n".encode())
"""
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def expected(transport):
    return [f"rank {rank} of 2: 3 by {transport}" for rank in range(2)]


def master():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused_port())}


def need_module(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")


@pytest.fixture
def job(tmp_path):
    return sys.executable, write_script(tmp_path, JOB)


@pytest.fixture
def mpich():
    path = shutil.which("mpiexec.hydra", path=sysconfig.get_path("scripts"))
    return path or pytest.skip("needs MPICH: pip install mpich")


def test_torchrun_with_a_restart(job):
    need_module("torch")
    flags = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={unused_port()}"]
    result = run(*TORCHRUN, *flags, job[1], env={"FAIL_AT": "0"})
    assert (result.status, result.lines) == (0, expected("shm")), result.err
    assert "failing on purpose" in result.err


def test_torchrun_on_two_nodes(job):
    need_module("torch")
    with Network(2) as network:
        flags = ["--nnodes=2", f"--master-addr={network.hosts[0].ip}"]
        first, second = run_together(
            *(
                h.command(*TORCHRUN, *flags, f"--node-rank={n}", job[1])
                for n, h in enumerate(network.hosts)
            )
        )
    assert first.lines + second.lines == expected("tcp"), first.err + second.err


def test_a_gloo_script_runs_under_ccl_run(tmp_path):
    need_module("torch")
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(x)
        print(x.item(), dist.is_torchelastic_launched())
        dist.destroy_process_group()
        """,
    )
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    result = run(*CCL_RUN, "--standalone", "--nproc_per_node=2", script, env=env)
    assert (result.status, result.lines) == (0, ["[0] 3 True", "[1] 3 True"]), result.err


def test_two_mpich_jobs_side_by_side(mpich, job):
    command = mpich, "-localhost", "127.0.0.1", "-n", 2, *job
    for result in run_together(command, command):
        assert (result.status, result.lines) == (0, expected("shm")), result.err


def test_mpich_with_a_pmi_port(mpich, job):
    command = mpich, "-localhost", "127.0.0.1", "-pmi-port", "-n", 2, *job
    unsized, result = run(*command), run(*command, env={"WORLD_SIZE": "2"} | master())
    assert unsized.status and "Export WORLD_SIZE" in unsized.err
    assert (result.status, result.lines) == (0, expected("shm")), result.err


def test_mpich_across_hosts(mpich, job, tmp_path):
    with Network(2) as network:
        first, second = network.hosts
        enter = " ".join(second.command())
        ssh = write_script(tmp_path, f'#!/bin/sh\nshift 2\nexec {enter} sh -c "$*"\n', "ssh")
        ssh.chmod(0o755)
        command = first.command(mpich, "-launcher", "ssh", "-launcher-exec", ssh, "-n", 2)
        command += ["-localhost", first.ip, "-hosts", f"{first.ip},{second.ip}", *job]
        result = run(*command, env={"CCL_COMM_ID": f"{first.ip}:7000"})
        unaddressed = run(*command)
    assert (result.status, result.lines) == (0, expected("tcp")), result.err
    assert unaddressed.status and "CCL_COMM_ID" in unaddressed.err


def test_open_mpi(job):
    mpiexec = os.environ.get("OPEN_MPIEXEC")
    if not mpiexec:
        pytest.skip("set OPEN_MPIEXEC to Open MPI's mpiexec, installed apart from MPICH")
    with Network(1) as network:  # It will not start on loopback alone.
        command = network.hosts[0].command(mpiexec, "--allow-run-as-root", "--oversubscribe")
        results = run_together(*[(*command, "-n", 2, *job)] * 2)
        command[command.index(mpiexec)] = os.path.join(os.path.dirname(mpiexec), "prterun")
        command[-1:] = "--map-by", ":oversubscribe", "-n", 2, *job
        unsized = run(*command)
        results.append(run(*command, env={"WORLD_SIZE": "2"} | master()))
    assert unsized.status and "Export WORLD_SIZE" in unsized.err
    for result in results:
        assert (result.status, result.lines) == (0, expected("shm")), result.err


def test_two_jobs_form_a_third_communicator_from_an_id_in_a_file(tmp_path):
    script = write_script(
        tmp_path,
        """
        import pathlib, sys, time, ccl
        first_rank, file = int(sys.argv[1]), pathlib.Path("id.txt")
        with ccl.init() as own:
            if first_rank + own.rank == 0:
                pathlib.Path("draft").write_text(f"{ccl.get_unique_id()}\\n")
                pathlib.Path("draft").rename(file)
            while not file.exists():
                time.sleep(0.01)
            uid = ccl.UniqueId(file.read_text())
            with ccl.comm_init_rank(3, uid, first_rank + own.rank) as both:
                print(own.all_reduce(1), both.all_reduce(both.rank + 1))
        """,
    )
    trainers, server = run_together(
        (*CCL_RUN, "-n", 2, script, 0), (*CCL_RUN, script, 2), cwd=tmp_path
    )
    assert (trainers.lines, server.lines) == (["[0] 2 6", "[1] 2 6"], ["[0] 1 6"])


@pytest.mark.slow
def test_slurm(job):
    search_path = f"{os.environ['PATH']}:/usr/sbin"
    if not all(
        shutil.which(name, path=search_path) for name in ("munged", "slurmctld", "slurmd", "srun")
    ):
        pytest.skip("needs Debian's munge, slurmctld, slurmd and slurm-client")
    name = socket.gethostname().partition(".")[0]
    with contextlib.ExitStack() as stack:
        (host,) = stack.enter_context(Network(1)).hosts
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        write_script(
            folder,
            f"""
            ClusterName=test
            SlurmctldHost={name}(127.0.0.1)
            SlurmUser=root
            AuthInfo=socket={folder}/socket
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            NodeName={name} NodeAddr=127.0.0.1 CPUs=1
            PartitionName=all Nodes=ALL Default=YES State=UP
            """,
            "slurm.conf",
        )
        options = {
            "env": {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": search_path},
            "cwd": folder,
        }
        quiet = {"stdout": subprocess.DEVNULL, "stderr": None}
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        munged = "munged", "-F", f"--socket={folder}/socket", *files
        for daemon in (munged, ("slurmctld", "-D"), ("slurmd", "-D")):
            stack.enter_context(started(*host.command(*daemon), **options, **quiet))
            wait_until((folder / "socket").exists)
        wait_until(lambda: "idle" in run(*host.command("sinfo", "-h"), **options).out)
        for plugin in ("none", "pmi2"):
            srun = host.command("srun", "--overcommit", f"--mpi={plugin}", "-n", 2)
            result = run(*srun, *job, **options)
            assert (result.status, result.lines) == (0, expected("shm")), result.err
        result = run(
            *srun, *job, **options | {"env": options["env"] | master() | {"WORLD_SIZE": "2"}}
        )
        assert (result.status, result.lines) == (0, expected("shm")), result.err
        # An interactive shell is a world of one, and an srun from it is not.
        size = f"{sys.executable} -c 'import ccl; print(\"world of\", ccl.init().size)'"
        terminal, its_end = os.openpty()
        stack.callback(os.close, terminal)
        stack.callback(os.close, its_end)
        os.write(terminal, f"{size} >alone; srun --overlap -O -n 2 {size} >both; exit\n".encode())
        run(*srun, "--pty", "bash", "--norc", stdin=its_end, stdout=its_end, **options)
        assert (folder / "alone").read_text() == "world of 1\n"
        assert (folder / "both").read_text().count("2") == 2
        # A batch script has Slurm's variables too, but is a world of one.
        alone = f"{sys.executable} -c 'import ccl; print(ccl.init().size)'"
        run(
            *host.command("sbatch", "--wait", "-O", "-n", 2, "-o", "out", "--wrap", alone),
            **options,
        )
        assert (folder / "out").read_text() == "1\n"


@pytest.mark.slow
def test_ray_actors(tmp_path):
    need_module("ray")
    script = write_script(
        tmp_path,
        """
        import sys, ccl, ray

        @ray.remote
        class Worker:
            def make_id(self):
                return ccl.get_unique_id("auto")

            def work(self, uid, rank):
                with ccl.comm_init_rank(2, uid, rank) as comm:
                    return comm.all_reduce(rank + 1)

        ray.init(address="local", num_cpus=2, num_gpus=0, object_store_memory=10**8,
                 include_dashboard=False, _temp_dir=sys.argv[1])
        workers = [Worker.remote() for _ in range(2)]
        uid = workers[1].make_id.remote()
        print(ray.get([worker.work.remote(uid, rank) for rank, worker in enumerate(workers)]))
        ray.shutdown()
        """,
    )
    # Without this file Ray asks the clouds' metadata services where it is, statistics off or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    env = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, on Linux too.
    }
    with Network(1) as network, tempfile.TemporaryDirectory() as short_path:
        result = run(*network.hosts[0].command(sys.executable, script, short_path), env=env)
    assert result.status == 0 and "[3, 3]" in result.lines, result.err
