"""What has been released must keep working: add to public_names.txt, and take nothing out.

`python tests/test_public_names.py > tests/public_names.txt` writes the file anew. It leaves out
annotations and whatever the standard library supplies, as those differ between versions of Python.
"""

import dis
import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pytest

MODULES = ["ccl", "ccl.algorithms", "ccl.npu", "ccl.testing", "ccl.torch", "ccl.transports"]
# Only ccl makes these, so their constructors are no promise.
HANDED_OUT = {"ccl.Communicator", "ccl.Work", "ccl.npu.ContextHolder", "ccl.npu.TilingContext"}
HANDED_OUT |= {"ccl.transports.Meeting"}
OPAQUE = {"ccl.npu.IpcHandle"}
UNPROMISED_SPECIALS = {"annotate_func", "del", "dir", "init", "new", "post_init", "reduce", "repr"}


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "ccl"


def is_public(name, value):
    """Special methods count if we wrote them, and not if a dataclass or the like made them."""
    if not name.startswith("_"):
        return not name.startswith("test_")  # Only pytest calls the contracts' tests.
    return (
        name.endswith("__")
        and name.strip("_") not in UNPROMISED_SPECIALS
        and inspect.isfunction(value)
        and is_ours(value)
        and not inspect.unwrap(value).__code__.co_filename.startswith("<")
    )


def set_by_constructor(kind):
    constructor = vars(kind).get("__init__")
    steps = (
        dis.get_instructions(inspect.unwrap(constructor)) if inspect.isfunction(constructor) else ()
    )
    return [
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname == "STORE_ATTR" and "self" in str(before.argval)
    ]


def describe_class(path, kind):
    bases = list(filter(is_ours, kind.__mro__))
    has_constructor = any({"__init__", "__new__"} & vars(base).keys() for base in bases)
    is_made_by_users = has_constructor and not issubclass(kind, enum.Enum)
    yield path + signature(kind) if is_made_by_users and path not in HANDED_OUT else path
    members = {}
    for base in reversed(bases):
        members |= dict.fromkeys([*inspect.get_annotations(base), *set_by_constructor(base)])
        members |= {name: value for name, value in vars(base).items() if name in dir(kind)}
    for name, value in members.items():
        if is_public(name, value):
            member = getattr(kind, name, None)
            is_method = callable(member) and not inspect.isclass(member)
            yield f"{path}.{name}{signature(member) if is_method else ''}"


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        path, value = f"{module_name}.{name}", getattr(module, name)
        if path in OPAQUE:
            yield path
        elif inspect.isclass(value):
            yield from describe_class(path, value)
        else:
            yield path + signature(value) if inspect.isroutine(value) else path


def section(module_name):
    return [f"# {module_name}", *sorted(describe(module_name))]


@pytest.mark.parametrize("module_name", MODULES)
def test_names_and_signatures(module_name):
    if module_name == "ccl.torch":
        pytest.importorskip("torch")
    sections = Path(__file__).with_name("public_names.txt").read_text().split("\n\n")
    assert len(sections) == len(MODULES)
    assert section(module_name) == sections[MODULES.index(module_name)].splitlines()


def test_no_module_with_public_names_is_left_out():
    source = Path(__file__).parents[1] / "src"
    found = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for path in source.rglob("*.py")
        if re.search(r"^__all__\b", path.read_text(), re.M)
    }
    found.remove("ccl.torch.npu")  # Its import changes torch, so jobs/npu_device.py has its names.
    assert found == set(MODULES)


if __name__ == "__main__":
    print("\n\n".join("\n".join(section(name)) for name in MODULES))
