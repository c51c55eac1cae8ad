"""Running the `ccl` command inside the test's own process, which saves starting one."""

import contextlib
import io

from ccl.tools.main import main
from support.launching import Result


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*map(str, arguments)])
    return Result(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one line with which a command refuses its input."""
    result = command(*arguments)
    assert result.status == 2, result
    assert len(result.err.splitlines()) == 1, result.err
    return result.err
