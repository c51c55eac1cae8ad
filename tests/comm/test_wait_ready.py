import math

import pytest

import ccl


@pytest.mark.parametrize("timeout", ["a", -1, math.nan])
def test_a_bad_timeout_is_refused_and_harms_nothing(timeout):
    with ccl.init() as comm:
        with pytest.raises(ccl.ArgumentError, match="expected seconds from 0"):
            comm.wait_ready(timeout)
        comm.wait_ready(0)
        assert comm.all_reduce(3) == 3
