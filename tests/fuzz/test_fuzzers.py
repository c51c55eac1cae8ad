import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(not find_spec("atheris"), reason="needs atheris")
@pytest.mark.parametrize("target", ["link", "root", "messages"])
def test_fuzzing_finds_nothing(target, tmp_path):
    script = Path(__file__).with_name("fuzz_peers.py")
    options = ["-max_total_time=30", "-len_control=0", "-max_len=256", "-malloc_limit_mb=-1"]
    options.append("-timeout=20")  # For one input.
    command = [sys.executable, script, target, *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stderr[-300:])
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
