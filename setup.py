"""The C extensions. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(f"ccl runs on Linux only, and this is {sys.platform}. Use a container or WSL.")


def extension(name: str, sources: str) -> Extension:
    return Extension(
        name,
        sorted(glob(sources)),
        depends=sorted(glob("transports/c/*.h") + glob("ccl/**/*.h", recursive=True)),
        include_dirs=["transports/c", "ccl/engine/kernels_c"],
        define_macros=[("_GNU_SOURCE", "1")],
        extra_compile_args=[
            *("-std=c11", "-O3", "-fvisibility=hidden", "-flto", "-fno-plt"),
            *("-isystem", numpy.get_include()),
        ],
        extra_link_args=["-O3", "-flto"],
    )


EXTENSIONS = [
    extension("ccl._os", "ccl/_os.c"),
    extension("ccl.transports._links", "transports/c/*.c"),
    extension("ccl.engine._kernels", "ccl/engine/kernels_c/*.c"),
    extension("ccl.engine._engine", "ccl/engine/c/*.c"),
]

setup(ext_modules=[each for each in EXTENSIONS if each.sources])
