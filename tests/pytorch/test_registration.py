import sys
import textwrap

import pytest

from support.launching import run, write_script

WORKS = """
import torch, torch.distributed as dist
dist.init_process_group("ccl", store=dist.HashStore(), rank=0, world_size=1)
import ccl.torch
assert ccl.torch.communicator().size == 1
"""


def python(*scripts, **env):
    code = "".join(map(textwrap.dedent, scripts))
    result = run(sys.executable, "-P", "-W", "error", "-c", code, env=env)
    assert result.status == 0, result.err
    return result


def test_import_torch_registers_and_changes_nothing_else():
    script = """
        import sys, torch, torch.distributed as dist
        assert not {"ccl", "zmq"} & set(sys.modules)
        assert dist.is_backend_available("ccl") and not hasattr(torch, "npu")
        for backend in None, "gloo", "cpu:gloo":
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            assert dist.group.WORLD.name() == "gloo", backend
            dist.destroy_process_group()
    """
    python(script, WORKS)


def test_a_program_may_have_a_module_of_our_name(tmp_path):
    (tmp_path / "ccl.py").write_text("raise SystemExit('the program did not ask for this')")
    script = write_script(tmp_path, "import torch; print('imported')" + WORKS)
    result = run(sys.executable, script)
    assert result.out == "imported\n"
    assert f"{tmp_path}/ccl.py hides the ccl package" in result.err


@pytest.mark.timeout(400)
def test_an_old_torch_is_refused_and_a_new_one_tried(run_script, tmp_path):
    script = """
        import importlib, pytest, torch, torch.distributed as dist
        from ccl.torch import releases
        torch.__version__ = "2.7.1+cpu"
        importlib.reload(releases)
        with pytest.raises(RuntimeError, match="2.8 or newer, and this is 2.7.1.*pip install"):
            dist.init_process_group("ccl", store=dist.HashStore(), rank=0, world_size=1)
        for torch.__version__ in "2.8.0a0+git1", "2.100.0", "3.0.0":
            importlib.reload(releases).check_release()
    """
    result = run_script(write_script(tmp_path, script))
    assert result.status == 0, result.err


def test_our_import_may_come_first_and_adds_no_device():
    python("import ccl.torch\n", WORKS, "assert not hasattr(torch, 'npu')")


def test_without_autoload_and_beside_trouble():
    """Our import registers; it never raises, and never takes the name from another package."""
    script = """
        import importlib, sys
        from unittest import mock
        import torch.distributed as dist
        assert "_ccl_autoload" not in sys.modules and "ccl" not in dist.Backend.backend_list

        with mock.patch.object(dist.Backend, "register_backend", side_effect=TypeError("changed")):
            import ccl.torch

        dist.Backend.register_backend("ccl", print, devices=["cpu"])
        importlib.reload(ccl.torch)
        assert dist.Backend._plugins.pop("CCL").creator_fn is print

        importlib.reload(ccl.torch)
    """
    result = python(script, WORKS, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "cannot register ccl as a backend of torch: TypeError('changed')" in result.err


def test_without_torch_our_import_says_what_to_install():
    result = run(
        sys.executable, "-P", "-c", "import sys; sys.modules['torch'] = None; import ccl.torch"
    )
    assert "pip install torch" in result.err
