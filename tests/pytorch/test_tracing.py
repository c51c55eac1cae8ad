"""CCL_TRACE under the backend, in a job of torchrun's."""

import pytest

from support.launching import unused_port, write_script
from support.tools import calls_in, command, read_records

JOB = """\
import torch, torch.distributed as dist
dist.init_process_group("ccl")
dist.all_reduce(torch.ones(100, dtype=torch.bfloat16), async_op=True).wait()
dist.broadcast(torch.ones(3), 1, group=dist.new_group([0, 1]))
dist.destroy_process_group()
"""


@pytest.mark.timeout(400)
def test_a_trace_has_the_programs_lines_and_can_be_replayed(tmp_path, run_script):
    script, folder = write_script(tmp_path, JOB), tmp_path / "trace"
    torchrun = write_script(tmp_path, "from torch.distributed.run import main; main()", "start.py")
    master = "--master-addr=127.0.0.1", f"--master-port={unused_port()}"
    result = run_script(
        torchrun, "--nproc-per-node=2", *master, script, env={"CCL_TRACE": str(folder)}
    )
    assert result.status == 0, result.err
    for records in read_records(folder):
        sites = {call["name"]: call["site"] for call in calls_in(records)}
        assert (sites["all_reduce"], sites["broadcast"]) == ([str(script), 3], [str(script), 4])
    replay = command("replay", folder)
    assert replay.status == 0, replay.err
    assert "job.py:3" in replay.out
