"""Torch's own `distributed_test` cases on our backend. It takes unittest's arguments.

Its subgroup cases need 8 ranks. They are forked, as spawning would import torch in each, each time.
"""

import multiprocessing
import os
import tempfile
import unittest

os.environ |= {"BACKEND": "ccl", "WORLD_SIZE": "8", "TEMP_DIR": tempfile.mkdtemp()}

from torch.testing._internal.common_distributed import DistTestCases

import ccl.torch.group  # noqa: F401 (Once, rather than in every rank.)

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("ccl")

# Its decorators read the variables and features above when it is imported.
from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _check_return_codes(self, fn, elapsed_time):
        # Torch passes a case that started no process, and looks at rank 0's status alone.
        statuses = [process.exitcode for process in self.processes]
        assert len(statuses) == int(self.world_size)
        super()._check_return_codes(fn, elapsed_time)
        assert not any(statuses) or fn in self.skip_return_code_checks, statuses


unittest.main()
