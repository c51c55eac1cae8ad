"""Importing this makes errors cite the program's own line, past torch and other packages."""

import contextlib
import os
import sys
import sysconfig
import tempfile
import warnings

import torch
import typing_extensions

import _ccl_autoload
from ccl.engine.sites import INSTALLED_FOLDERS, LIBRARY_FOLDERS

_PACKAGES = os.path.dirname(os.path.dirname(torch.__file__))
_FRAMEWORKS = ("torch", "accelerate", "transformers", "lightning", "pytorch_lightning")
_WRAPPERS = (_ccl_autoload, contextlib, typing_extensions, warnings)

# These are no help even in a program that is itself installed.
LIBRARY_FOLDERS.extend(os.path.join(_PACKAGES, name, "") for name in _FRAMEWORKS)
LIBRARY_FOLDERS.extend(str(module.__file__) for module in _WRAPPERS)

_INSTALLED = {_PACKAGES, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")}
_INSTALLED |= {path for path in sys.path if path.endswith(("site-packages", "dist-packages"))}
INSTALLED_FOLDERS.extend(os.path.join(folder, "") for folder in _INSTALLED)
# Python's frozen modules, and the code that torch.compile writes.
_INDUCTORS = os.path.join(tempfile.gettempdir(), "torchinductor_")
INSTALLED_FOLDERS.extend(["<frozen ", "<eval_with_key>", _INDUCTORS])
