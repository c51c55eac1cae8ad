"""Torch's own `distributed_test` cases for Gloo, unedited. It takes unittest's arguments.

`WORLD_SIZE` ranks are forked, as spawning would import torch in each, each time.
"""

import multiprocessing
import os
import tempfile
import unittest

os.environ |= {"BACKEND": "gloo", "TEMP_DIR": tempfile.mkdtemp()}

import torch.distributed as dist

# Its decorators read the variables above when it is imported.
from torch.testing._internal.distributed import distributed_test

import ccl.torch.joining


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *args):
        is_ours = ccl.torch.lookup.calls_of(dist.group.WORLD) is not None
        assert is_ours == bool(os.environ.get("CCL_REPLACE"))
        super().run_test(*args)

    def _check_return_codes(self, fn, elapsed_time):
        # Torch passes a case that started no process, and looks at rank 0's status alone.
        statuses = [process.exitcode for process in self.processes]
        assert len(statuses) == int(self.world_size)
        super()._check_return_codes(fn, elapsed_time)
        assert not any(statuses) or fn in self.skip_return_code_checks, statuses


unittest.main()
