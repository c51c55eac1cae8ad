"""The tests of mpi4py, and of packages that use it, unedited. All of them come from PyPI."""

import os
import re
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from support.launching import CCL_RUN, finish, started

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MPI4PY = "mpi4py==4.1.2"
FILES = """cco_obj cco_buf cco_vec p2p_obj p2p_buf msgspec msgzero status request op environ comm
    group comm_topo cco_nb_buf cco_nb_vec p2p_obj_matched util_pkl5""".split()  # noqa: SIM905
N_CASES, N_PASSED_BY_MPICH = 1005, 957

LEFT_OUT = {
    "graph topologies": r"comm_topo.*test(Constructor(Cart|Graph)comm|Distgraphcomm|Graph\w+)$",
    "C and Fortran handles": r"comm_topo.*testCartcomm|p2p_buf.*testConstructor|testToMemory",
    "mpi4py's table of locks": r"p2p_obj.*testCommLock",
    "mpi4py's limit of 32 ops": r"testCreateMany",
    "refusing GPU buffers that the host can read": r"(CAIBuf|GPUBuf\w*)\.test(Buffer|Descr\w+)$",
}


def call(*command, **options):
    with started(*command, **options) as process:
        return finish(process, 800)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("pypi"))


class Shelf:
    """An environment on top of ours, and the sources of its packages, which have the tests."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("platlib", vars={"platbase": folder}))
        ours = sysconfig.get_path("platlib")
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
        self.install(MPI4PY)

    def pip(self, *arguments):
        result = call(self.python, "-m", "pip", "--quiet", *arguments)
        assert result.status == 0, result.err

    def install(self, *requirements):
        self.pip("install", *requirements)

    def source_of(self, requirement):
        name, version = requirement.split("==")
        source = self.folder / f"{name.replace('-', '_')}-{version}"
        if not source.exists():
            self.pip("download", "--no-deps", "--no-binary", name, "-d", self.folder, requirement)
            shutil.unpack_archive(f"{source}.tar.gz", self.folder, filter="data")
        return source

    def run(self, nranks, folder, *arguments):
        launcher = (self.python, *CCL_RUN[1:], "-n", nranks, "--replace", "mpi4py")
        return call(*launcher, *arguments, cwd=folder)


@pytest.mark.parametrize("nranks", [2, 3])
def test_mpi4pys_own_cases(shelf, nranks):
    folder = shelf.source_of(MPI4PY) / "test"
    n_run, n_skipped, failed = 0, 0, set()
    for name in FILES:
        # The launcher must not stop a rank that is still to print its summary.
        arguments = "--keep-going", "main.py", "--no-builddir", "-q", f"test_{name}"
        text = shelf.run(nranks, folder, *arguments).err
        counts = re.findall(r"^\[\d\] Ran (\d+) tests", text, re.MULTILINE)
        assert len(counts) == nranks, text
        n_run += int(counts[0])
        n_skipped += max(map(int, re.findall(r"skipped=(\d+)", text)), default=0)
        failed |= set(re.findall(r"^\[\d\] (?:ERROR|FAIL): \w+ \(([\w.]+)\)", text, re.MULTILINE))
    by_feature = {
        feature: {case for case in failed if re.search(pattern, case)}
        for feature, pattern in LEFT_OUT.items()
    }
    n_passed = n_run - n_skipped - len(failed)
    print(n_passed, "pass,", n_skipped, "skip;", {k: len(v) for k, v in by_feature.items()})
    assert failed == set().union(*by_feature.values())
    assert all(by_feature.values()), "a feature that is listed has no failure"
    assert n_run == N_CASES and n_passed >= 0.95 * N_PASSED_BY_MPICH


def test_futures(shelf):
    script = "demo/futures/test_futures.py"
    result = shelf.run(3, shelf.source_of(MPI4PY), "-m", "mpi4py.futures", script)
    assert result.status == 0 and "Ran 117 tests" in result.err, result.err


@pytest.mark.parametrize("script", ["test_mpi.py", "test_mpi_with_dill.py"])
def test_schwimmbad(shelf, script):
    shelf.install("schwimmbad==0.4.2", "dill", "multiprocess")
    result = shelf.run(3, shelf.source_of("schwimmbad==0.4.2") / "tests", script)
    assert result.status == 0, result.err


def test_pylops(shelf):
    shelf.install("pylops-mpi==0.8.0", "pytest-mpi", "pytest==8.*")  # It uses pytest's insides.
    names = "distributedarray", "blockdiag", "stack", "halo", "matrixmult"
    arguments = "-m", "pytest", "-q", "--with-mpi", *(f"test_{name}.py" for name in names)
    result = shelf.run(2, shelf.source_of("pylops-mpi==0.8.0") / "tests", *arguments)
    assert result.status == 0 and "138 passed" in result.out, result.out + result.err


@pytest.mark.skipif(not os.path.exists("/usr/include/fftw3.h"), reason="needs libfftw3-dev")
@pytest.mark.parametrize("script", ["test_pencil.py", "test_darray.py", "test_mpifft.py"])
def test_mpi4py_fft(shelf, script):
    shelf.install("mpi4py-fft==2.0.6")
    result = shelf.run(2, shelf.source_of("mpi4py-fft==2.0.6") / "tests", script)
    assert result.status == 0, result.err
