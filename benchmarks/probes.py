"""This machine's limits: memory bandwidth, transfers between two cores, and TCP on loopback."""

import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    program = Path(folder, "probes")
    flags = ["-O3", "-std=c11", "-D_GNU_SOURCE", "-I", HERE.parent / "src/ccl/transports/c"]
    subprocess.run(["cc", *flags, HERE / "probes.c", "-o", program], check=True)
    subprocess.run([program], check=True, timeout=300)
