"""The public names are documented. tests/public_names.txt pins them."""

import inspect
import re
from pathlib import Path

from ccl import npu


def public_objects():
    for name in npu.__all__:
        yield name, (value := getattr(npu, name))
        has_members = inspect.isclass(value) and value is not npu.IpcHandle  # It is opaque.
        for base in value.__mro__ if has_members else ():
            if base.__module__.startswith("ccl.npu."):
                members = (member for member in vars(base) if not member.startswith("_"))
                yield from ((f"{name}.{member}", getattr(value, member)) for member in members)


def test_every_class_function_and_property_has_a_docstring():
    assert not [
        name
        for name, value in public_objects()
        if (callable(value) or isinstance(value, property)) and not value.__doc__
    ]


def test_the_page_on_devices_has_every_name():
    words = set(
        re.findall(r"\w+", (Path(__file__).parents[2] / "docs/guides/devices.md").read_text())
    )
    assert not set(npu.__all__) - words
