"""Running the `ccl` command inside the test's own process, which saves starting one."""

import contextlib
import io
import json
from pathlib import Path

from ccl.tools.main import main
from support.launching import Result
from support.processes import wait_until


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


def read_records(folder):
    """Each process's records, ordered by its rank in its first communicator."""
    files = [list(map(json.loads, path.read_text().splitlines())) for path in folder.iterdir()]
    return sorted(files, key=lambda records: next(r["rank"] for r in records if "rank" in r))


def wait_for_calls(folder, name, count):
    """Until the processes that are writing this trace have begun so many calls of that name."""
    paths = Path(folder).iterdir
    wait_until(lambda: sum(path.read_text().count(f'"{name}"') for path in paths()) >= count)


def calls_in(records):
    """Each call's record, with those of its end added under 'end'."""
    ends = {record["id"]: record for record in records if record["record"] == "end"}
    return [r | {"end": ends.get(r["id"])} for r in records if r["record"] == "call"]
