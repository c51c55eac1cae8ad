"""The secret that processes share when nobody hands them an id: `CCL_TOKEN`, or a file."""

import contextlib
import os
import tempfile
from pathlib import Path

from ccl import settings
from ccl.bootstrap.unique_id import derive_key
from ccl.errors import ArgumentError

MAX_TOKEN_BYTES = 4096


def token_path() -> Path:
    """Where the token is kept. A shared home folder carries it to every node."""
    folder = settings.read("XDG_CONFIG_HOME") or ""
    return Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "ccl/token")


def read_token(*, one_host: bool = False) -> bytes:
    """The token, made on first use. A job on `one_host` can do without a home folder."""
    if text := settings.read("CCL_TOKEN"):
        return os.fsencode(text)
    paths = [token_path()]
    if one_host:
        paths.append(Path(f"/tmp/ccl-{os.geteuid()}/token"))  # Not TMPDIR: ranks may differ in it.
    reasons = []
    for path in paths:
        try:
            if not path.exists():
                _create(path)
            return _read(path)
        except OSError as error:
            reasons.append(f"{path} ({error.strerror})")
    raise ArgumentError(
        f"cannot keep a token in {' or '.join(reasons)}; set CCL_TOKEN to one long random text "
        "in every process, or XDG_CONFIG_HOME to a folder that you may write to"
    )


def root_key_for(token: bytes, port: int) -> bytes:
    """The key of a root that is opened by token. Nodes may spell the host as they like."""
    return derive_key(token, f"root at port {port}")


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Owner-only.
        draft.write(os.urandom(32).hex() + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        # Ranks race to get here. A link appears whole, and only the first is made, on NFS too.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        raw = file.read(MAX_TOKEN_BYTES + 1)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ArgumentError(
            f"the token file {path} must belong to you and be closed to others; run "
            f"`chmod 600 {path}`, or set CCL_TOKEN"
        )
    utf_16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = raw.decode("utf-16", "replace") if utf_16 else raw.decode("utf-8-sig", "surrogateescape")
    if not text.strip() or len(raw) > MAX_TOKEN_BYTES:
        raise ArgumentError(
            f"the token file {path} must hold 1 to {MAX_TOKEN_BYTES} bytes of text; delete it to "
            "have a new one made"
        )
    return text.strip().encode(errors="surrogateescape")
