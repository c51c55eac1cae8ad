"""A process that has a launcher's variables only because a rank started it."""

import sys

from support.launching import CCL_RUN, run, write_script

TOOL = "import ccl; c = ccl.init(); print('tool of', c.size, 'got', c.all_reduce(100))"
INHERITED = "inherited its rank from its ancestor"


def run_job(folder, body):
    head = f"""
        import os, subprocess, sys, ccl
        def tool(**env):
            command = [sys.executable, "-P", "-c", {TOOL!r}]
            if os.environ["RANK"] == "0":
                return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        """
    return run(*CCL_RUN, "-n", 2, write_script(folder, head + body))


def test_a_tool_that_takes_a_ranks_place_is_pointed_out(tmp_path):
    body = """
        if result := tool():
            print(result.stderr)
        else:
            comm = ccl.init()
            comm.all_reduce(1)
            comm.barrier()
    """
    result = run_job(tmp_path, body)
    assert "Rank 0 is pid" in result.out and "CCL_ALONE=1" in result.out
    warning, _, error = result.err.partition("RankLostError")
    assert result.status == 1 and INHERITED in warning and INHERITED in error, result.err


def test_a_tool_that_comes_after_init_blames_itself(tmp_path):
    body = """
        comm = ccl.init()
        if result := tool(CCL_INIT_TIMEOUT="0.3", MASTER_PORT="1", PMI_ID=os.environ["RANK"]):
            print(result.stderr)
        comm.barrier()
    """
    result = run_job(tmp_path, body)
    warning, _, error = result.out.rpartition("Error: ")
    assert result.status == 0 and INHERITED in warning and INHERITED in error, result


def test_a_tool_can_run_alone(tmp_path):
    body = """
        if result := tool(CCL_ALONE="1"):
            print(result.stdout + result.stderr, end="")
        print(ccl.init().all_reduce(1))
    """
    result = run_job(tmp_path, body)
    assert (result.lines, result.err) == (["[0] 2", "[0] tool of 1 got 100", "[1] 2"], "")


def test_wrappers_and_nested_launchers_get_no_warning(tmp_path):
    wrapper = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    tool = sys.executable, "-P", "-c", TOOL
    wrapped = run(*CCL_RUN, "-n", 2, "--no-python", sys.executable, "-c", wrapper, *tool)
    nested = run(*CCL_RUN, "--no-python", *CCL_RUN, "-n", 2, "--no-python", *tool)
    for result in wrapped, nested:
        assert result.out.count("tool of 2 got 200") == 2 and not result.err, result
