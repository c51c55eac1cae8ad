import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_custom_tiling(capsys):
    runpy.run_path(str(EXAMPLES / "custom_tiling.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "runtime started: False" in output
    assert f"= {2 * sum(range(100_000))}" in output


def test_training_converges_with_no_race(monkeypatch):
    monkeypatch.setenv("CCL_NPU_CHECK", "1")
    command = [sys.executable, "-P", "-m", "ccl", "run", "-n", "2", EXAMPLES / "train_device.py"]
    lines = subprocess.check_output(command, text=True).splitlines()
    losses = [float(line.split()[-1]) for line in lines if "loss" in line]
    assert losses[-1] < losses[0] / 4
