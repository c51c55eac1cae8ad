"""What the server of `support.forked` imports once, so that no rank has to."""

import concurrent.futures.thread  # noqa: F401
import gc

import numpy.random
import numpy.testing  # noqa: F401
import pytest  # noqa: F401

import ccl.comm.create
import ccl.npu  # noqa: F401
from support import faults, oracle, ranks  # noqa: F401

gc.freeze()  # Or a rank's first collection would copy every page of the server's.
