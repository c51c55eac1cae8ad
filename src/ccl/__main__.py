"""`python -m ccl` is the `ccl` command."""

import sys

from ccl.tools.main import main

if __name__ == "__main__":
    sys.exit(main())
