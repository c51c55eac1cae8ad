"""Makes `npu` a device of torch. Nothing can undo that."""

import contextlib
import importlib.machinery
import inspect
import os
import signal
import sys
import types

import torch
from torch.utils import backend_registration

import _ccl_autoload
from ccl import exiting, log
from ccl.errors import UsageError
from ccl.replacements import is_ours

_UNUSED = "privateuseone"


def load() -> None:
    """Raises UsageError, with torch as it was, if the device cannot be had."""
    _check_alone()
    from ccl.torch.device.extension import native

    if native.has_autograd_run():
        raise UsageError(
            "it is too late to load the npu device: a backward pass has run, and autograd makes "
            "its queues only once; move `import ccl.torch.npu` to the top of the program"
        )
    from ccl.npu import allocator, creation, queues
    from ccl.torch import ordering, sites  # noqa: F401 (`sites` acts on import.)
    from ccl.torch.compiling import never_compiled, skip_frames
    from ccl.torch.device import callbacks, collectives, kernels, module, sharing, vendor

    for function in filter(inspect.isfunction, vars(callbacks).values()):
        skip_frames(function)
    never_compiled(callbacks.Operator)
    backend_registration.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", module)  # type: ignore[no-untyped-call]
    native.install(callbacks, kernels.names_on_host(), kernels.LAYOUT_ONLY)
    kernels.register()
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)

    allocator.collectors.append(native.collect)
    queues.fast_path_blockers.add(native)  # It changes a thread's stream, and tells nobody.
    creation.adopters.append((sharing.is_on_device, sharing.as_ccl))
    exiting.at_exit(_wait_for_autograd)
    os.register_at_fork(after_in_child=lambda: exiting.forget(_wait_for_autograd))
    ordering.make_group_streams = collectives.GroupStreams
    _ccl_autoload.register_for_npu()
    _stand_in_for_torch_npu(vendor, module)
    log.configure()
    log.logger.info("torch's npu device, torch_npu and the backend hccl are simulated by ccl")


def _wait_for_autograd() -> None:
    """At exit, for its threads on the devices. Ctrl-C then ends the process at once.

    The wait is in C++, where Python's handler cannot run. Nor could the exit safely go on after an
    interrupt, since a thread of autograd's that takes the GIL during finalization aborts.
    """
    from ccl.torch.device.extension import native

    for output in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # It is broken, or closed.
            output.flush()
    if has_pythons_handler := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    native.drain_autograd()
    if has_pythons_handler:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _check_alone() -> None:
    """Torch has room for one accelerator."""
    if (vendor := sys.modules.get("torch_npu")) and not is_ours(vendor):
        raise UsageError(
            f"cannot simulate the npu device, because the real torch_npu is in use ({vendor!r}); "
            "use its device, or run in an environment without that package"
        )
    other = torch._C._get_privateuse1_backend_name()
    if other == _UNUSED and (in_use := torch.accelerator.current_accelerator(check_available=True)):
        other = in_use.type
    if other != _UNUSED:
        remedy = (
            "hide its GPUs with CUDA_VISIBLE_DEVICES="
            if other == "cuda"
            else "do not import its package, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
        )
        raise UsageError(
            f"cannot simulate the npu device, because torch's accelerator is {other!r} already; "
            f"{remedy}, or install torch's CPU build"
        )


def _stand_in_for_torch_npu(vendor: types.ModuleType, module: types.ModuleType) -> None:
    vendor.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None, is_package=True)
    vendor.__name__ = vendor.__package__ = "torch_npu"
    sys.modules["torch_npu"] = vendor
    for package in ("torch", "torch_npu"):
        sys.modules |= {f"{package}.npu": module, f"{package}.npu.amp": module.amp}
