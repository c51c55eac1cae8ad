"""Each job's inputs and outputs as .npy files, for the option dump_path."""

import os
import re
import tempfile
from collections.abc import Sequence

import numpy as np

from ccl.errors import ArgumentError, plain
from ccl.log import logger
from ccl.npu.arguments import is_extension_float
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.uses import Run, Use


class Dump:
    """Writes into a new folder under `path`, so that ranks and runs never overwrite each other."""

    def __init__(self, path: str) -> None:
        try:
            os.makedirs(path, exist_ok=True)
            self._folder = tempfile.mkdtemp(prefix=f"pid{os.getpid()}-", dir=path)
        except OSError as error:
            raise ArgumentError(
                f"dump_path={path!r}: cannot write there ({error.strerror}); name another folder"
            ) from None

    def new_stem(self, name: str) -> str:
        """The start of the paths of one job's files, numbered in the order of issue."""
        number = id_generator(IdKind.FUNCTION_MAGIC_NAME).new_id()
        return os.path.join(self._folder, f"{number:06}.{re.sub(r'[^A-Za-z0-9_]+', '_', name)}")

    def around(self, name: str, uses: Sequence[Use], run: Run) -> Run:
        """`run`, with its inputs saved before it and its outputs after."""
        stem = self.new_stem(name)

        def run_and_save() -> None:
            save(stem, uses, outputs=False)
            run()
            save(stem, uses, outputs=True)

        return run_and_save


def save(stem: str, uses: Sequence[Use], *, outputs: bool) -> None:
    """Write one side of a job. A full disk only gets a warning: peers may be waiting for it."""
    for position, use in enumerate(use for use in uses if use.writes == outputs):
        path = f"{stem}.{'output' if outputs else 'input'}{position}.tensor{use.tensor_id}.npy"
        # The format has no name for bfloat16 or float8, whose values float32 holds exactly.
        array = use.array.astype(np.float32) if is_extension_float(use.array.dtype) else use.array
        try:
            np.save(path, array)
        except OSError as error:
            logger.warning("cannot dump %s to %s: %s", use.label, plain(path), error)
