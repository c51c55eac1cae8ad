"""`python -m ccl` is the `ccl` command."""

import sys

from ccl import _check_built
from ccl.tools.main import main

if __name__ == "__main__":
    _check_built()
    sys.exit(main())
