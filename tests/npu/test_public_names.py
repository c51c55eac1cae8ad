"""The reference lists the public names by topic. tests/public_names.txt pins them."""

import re
from pathlib import Path

from ccl import npu


def test_the_reference_has_every_name_once():
    page = (Path(__file__).parents[2] / "docs/reference/ccl.npu.rst").read_text()
    listed = re.findall(r"^\.\. (?:auto(?:function|class|exception)|data):: (\w+)", page, re.M)
    assert sorted(listed) == sorted(npu.__all__)
