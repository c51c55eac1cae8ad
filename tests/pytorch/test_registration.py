import sys
import textwrap

from support.launching import run

WORKS = """
import torch, torch.distributed as dist
dist.init_process_group("ccl", store=dist.HashStore(), rank=0, world_size=1)
assert type(dist.group.WORLD).__module__ == "ccl.torch.group"
"""


def python(*scripts, **env):
    code = "".join(map(textwrap.dedent, scripts))
    result = run(sys.executable, "-P", "-W", "error", "-c", code, env=env)
    assert result.status == 0, result.err
    return result


def test_import_torch_registers_and_loads_next_to_nothing():
    script = """
        import sys, torch
        ours = {name for name in sys.modules if name.partition(".")[0] in ("ccl", "zmq")}
        assert ours == {"ccl", "ccl.version", "ccl.torch", "ccl.torch.registration"}, ours
        assert torch.distributed.Backend.default_device_backend_map["cpu"] == "gloo"
        assert not hasattr(torch, "npu")
    """
    python(script, WORKS)


def test_our_import_may_come_first():
    python("import ccl.torch\n", WORKS)


def test_without_autoload_and_beside_trouble():
    """Our import registers; it never raises, and never takes the name from another package."""
    script = """
        import importlib, sys
        from unittest import mock
        import torch.distributed as dist
        assert "ccl" not in sys.modules and "ccl" not in dist.Backend.backend_list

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
