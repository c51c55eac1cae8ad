"""The C extensions. Everything else about the package is in pyproject.toml."""

import shutil
import sys
import sysconfig
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit(f"ccl runs on Linux only, and this is {sys.platform}. Use a container or WSL.")


class BuildOrExplain(build_ext):
    def build_extensions(self) -> None:
        if not shutil.which(compiler := self.compiler.compiler_so[0]):
            sys.exit(
                f"ccl needs a C compiler to build from source, and {compiler!r} was not found. "
                "Install one (apt install gcc, or dnf install gcc), or name yours in CC."
            )
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            sys.exit(
                "ccl needs Python's headers to build from source, and Python.h was not found. "
                "Install them (apt install python3-dev, or dnf install python3-devel)."
            )
        super().build_extensions()


def extension(name: str, *patterns: str) -> Extension:
    return Extension(
        name,
        sorted(source for pattern in patterns for source in glob(f"src/ccl/{pattern}")),
        depends=sorted(glob("src/ccl/**/*.h", recursive=True)),
        include_dirs=["src/ccl/transports/c", "src/ccl/engine/kernels_c"],
        define_macros=[("_GNU_SOURCE", "1")],
        extra_compile_args=[
            *("-std=c11", "-O3", "-fvisibility=hidden", "-flto", "-fno-plt"),
            # Wide loads of structs that were just written field by field would stall.
            *(["-fno-tree-slp-vectorize"] if name == "ccl.engine._engine" else []),
            *("-isystem", numpy.get_include()),
        ],
        extra_link_args=["-O3", "-flto"],
    )


EXTENSIONS = [
    extension("ccl._os", "_os.c"),
    extension("ccl.transports._links", "transports/c/*.c"),
    extension("ccl.engine._kernels", "engine/kernels_c/*.c"),
    extension(
        "ccl.engine._engine",
        "engine/core/*.c",
        "engine/binding/*.c",
        "transports/c/index.c",
    ),
]

setup(ext_modules=EXTENSIONS, cmdclass={"build_ext": BuildOrExplain})
