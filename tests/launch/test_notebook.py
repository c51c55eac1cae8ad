"""`spawn` in a real Jupyter kernel."""

import pytest

from support.processes import alive

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

DEFINE = """
import ccl, dataclasses, os, signal, time

@dataclasses.dataclass
class Sum:
    value: int

def work(comm, divisor):
    print("hello from", comm.rank)
    total = comm.all_reduce(comm.rank + 1) // divisor
    return comm.broadcast_object(Sum(total))
"""
# Jupyter's stop button signals the kernel's process group.
INTERRUPT = """
def stuck(comm, kernel_group):
    print(os.getpid())
    comm.barrier()
    if comm.rank == 0:
        os.killpg(kernel_group, signal.SIGINT)
    time.sleep(100)

assert os.getpgrp() == os.getpid()
ccl.spawn(stuck, 2, os.getpgrp())
"""


def test_cells_define_print_fail_and_are_interrupted(tmp_path, monkeypatch):
    for variable in ("HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    sources = [DEFINE, "ccl.spawn(work, 2, 0)", INTERRUPT, "ccl.spawn(work, 2, 1) == [Sum(3)] * 2"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    nbclient.execute(notebook, cwd=str(tmp_path), allow_errors=True, timeout=60)
    _, failed, interrupted, succeeded = (cell.outputs for cell in notebook.cells)

    def printed(outputs):
        return sorted("".join(output.get("text", "") for output in outputs).splitlines())

    assert failed[-1].ename == "ZeroDivisionError"
    assert "total = comm.all_reduce(comm.rank + 1) // divisor" in "".join(failed[-1].traceback)
    assert interrupted[-1].ename == "KeyboardInterrupt"
    assert len(printed(interrupted)) == 2 and not alive(printed(interrupted))
    assert printed(succeeded) == ["hello from 0", "hello from 1"]
    assert succeeded[-1].data["text/plain"] == "True"
