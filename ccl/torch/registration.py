"""The entry point that `import torch` calls. An exception here would break every torch program."""

import logging
from typing import Any

BACKEND_NAME = "ccl"


def register() -> None:
    """Give torch the backend's name, unless an earlier call or another package has taken it."""
    try:
        import torch.distributed as dist

        if dist.is_available() and BACKEND_NAME.upper() not in dist.Backend._plugins:
            dist.Backend.register_backend(BACKEND_NAME, _create, extended_api=True, devices=["cpu"])
    except Exception as error:
        # Not `warnings`, which `-W error` would turn into an exception.
        logging.getLogger("ccl").warning("cannot register ccl as a backend of torch: %r", error)


def _create(options: Any, config: Any) -> object:
    from ccl.torch.group import ProcessGroup
    from ccl.torch.rendezvous import join

    return ProcessGroup(join(options, config))
