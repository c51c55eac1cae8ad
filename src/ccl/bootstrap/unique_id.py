"""The unique id: where a root listens, the key to it, and the secret of one communicator."""

import enum
import hmac
import struct
import zlib
from typing import NamedTuple

from ccl.errors import ArgumentError

ID_BYTES = 128
KEY_BYTES = 16
NAMESPACE_BYTES = 6
MAX_HOST_BYTES = 78

_MAGIC = b"ccl"
_FORMAT = 1
_BODY = struct.Struct(f"!3sB{MAX_HOST_BYTES}sH{KEY_BYTES}s{KEY_BYTES}sB?{NAMESPACE_BYTES}s")
_REMEDY = "pass the whole of str(uid) or bytes(uid), for a uid from ccl.get_unique_id()"


class Hosting(enum.IntEnum):
    """Who starts the root, which decides what it means when nothing listens."""

    RUNNING = 0  # It ran when the id was made, so it has ended.
    RANK_0 = 1  # Rank 0 starts it during init, so the others wait.
    LAUNCHER = 2  # A process that is no rank starts it, perhaps late, so all wait.


class Fields(NamedTuple):
    """What an id holds. It is not to be logged."""

    host: str  # A name, an IP address, or '@' and the name of an abstract Unix socket.
    port: int
    root_key: bytes  # Opens the root: common to all its ids.
    nonce: bytes  # Sets this id apart from the root's others.
    hosting: Hosting = Hosting.RUNNING
    reusable: bool = False  # Not spent by success, since the next program will compute it again.
    namespace: bytes = bytes(NAMESPACE_BYTES)  # Where a loopback `host` is valid; else zeros.

    def to_id(self) -> "UniqueId":
        body = _BODY.pack(_MAGIC, _FORMAT, self.host.encode(), *self[1:])
        return UniqueId(body + _checksum(body))

    def __repr__(self) -> str:
        return f"Fields(host={self.host!r}, port={self.port}, ...)"


class UniqueId:
    """Names one communicator, and lets its holder join it. `get_unique_id` makes one.

    An id holds the address of a root and a secret. To pass it to another process, pickle it, or
    send `str(unique_id)` (256 hexadecimal digits) or `bytes(unique_id)` (128 bytes) and call
    `UniqueId` on that. Treat all three as a password. `repr` hides the secret, so it is safe to
    log. Ids are immutable, and can be compared and hashed.

    Args:
        value: An id, its bytes or its text. White space and quotes around the text are ignored.

    Raises:
        ArgumentError: The value is not an id, is damaged, or has another version's format.

    Example:
        >>> unique_id = ccl.get_unique_id()
        >>> unique_id
        <UniqueId ... at 127.0.0.1:...>
        >>> ccl.UniqueId(str(unique_id)) == ccl.UniqueId(bytes(unique_id)) == unique_id
        True
    """

    __slots__ = ("_fields", "_raw")
    _fields: Fields
    _raw: bytes

    def __init__(self, value: "UniqueId | str | bytes | bytearray | memoryview") -> None:
        self._raw = _to_raw(value)
        self._fields = _parse(self._raw)

    def __bytes__(self) -> bytes:
        """The id as 128 bytes, secret included."""
        return self._raw

    def __str__(self) -> str:
        """The id as 256 hexadecimal digits, secret included."""
        return self._raw.hex()

    def __repr__(self) -> str:
        """A short name and the root's address, without the secret."""
        root = join_address(self._fields.host, self._fields.port)
        return f"<UniqueId {name_of(self)[:4].hex()} at {root}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UniqueId):
            return NotImplemented
        return hmac.compare_digest(self._raw, other._raw)

    def __hash__(self) -> int:
        return hash(self._raw)

    def __reduce__(self) -> tuple[object, ...]:
        return UniqueId, (self._raw,)


def fields_of(uid: UniqueId) -> Fields:
    """The parts of the id."""
    return uid._fields


def secret_of(uid: UniqueId) -> bytes:
    """The communicator's 32 secret bytes. They do not depend on how the address is spelled."""
    return derive_key(uid._fields.root_key + uid._fields.nonce, "secret", 32)


def name_of(uid: UniqueId) -> bytes:
    """What the root knows the id by. It gives nothing away."""
    return derive_key(secret_of(uid), "name at the root")


def derive_id(uid: UniqueId, label: str, *, reusable: bool = False) -> UniqueId:
    """Another id at the same root, the same for all who hold `uid` and pass this label."""
    nonce = derive_key(secret_of(uid), f"derived id {label}")
    return uid._fields._replace(nonce=nonce, reusable=reusable).to_id()


def derive_key(secret: bytes, purpose: str, nbytes: int = KEY_BYTES) -> bytes:
    """A key for one purpose, from which `secret` cannot be recovered."""
    return hmac.digest(secret, purpose.encode(errors="surrogateescape"), "sha256")[:nbytes]


def join_address(host: str, port: int) -> str:
    """The address as people write it."""
    if host.startswith("@"):
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")


def _to_raw(value: UniqueId | str | bytes | bytearray | memoryview) -> bytes:
    # No error shows the value: a damaged id is still most of a secret.
    if isinstance(value, UniqueId):
        return bytes(value)
    if not isinstance(value, str):
        try:
            raw = memoryview(value).tobytes()
        except (TypeError, ValueError):
            raise ArgumentError(f"a {type(value).__name__} is no unique id: {_REMEDY}") from None
        if len(raw) == ID_BYTES:
            return raw
        if len(raw) < 2 * ID_BYTES:
            raise ArgumentError(f"a unique id has {ID_BYTES} bytes, not {len(raw)}: {_REMEDY}")
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        value = raw.decode(encoding, errors="replace")  # The text form, read from a file.
    digits = "".join(value.replace("\ufeff", "").split()).strip("'\"")
    if len(digits) != 2 * ID_BYTES:
        raise ArgumentError(
            f"a unique id has {2 * ID_BYTES} hexadecimal digits, not {len(digits)}: {_REMEDY}"
        )
    try:
        return bytes.fromhex(digits)
    except ValueError:
        raise ArgumentError(f"a unique id has only hexadecimal digits: {_REMEDY}") from None


def _parse(raw: bytes) -> Fields:
    body = raw[: _BODY.size]
    magic, version, host, port, root_key, nonce, hosting, reusable, namespace = _BODY.unpack(body)
    damaged = ArgumentError(f"this unique id is damaged, or is not one of ccl's: {_REMEDY}")
    if magic != _MAGIC or raw[_BODY.size :] != _checksum(body):
        raise damaged
    if version != _FORMAT:
        raise ArgumentError(
            f"this unique id has format {version}, not {_FORMAT}: use one version of ccl everywhere"
        )
    try:
        name = host.rstrip(b"\0").decode()
        return Fields(name, port, root_key, nonce, Hosting(hosting), reusable, namespace)
    except ValueError:
        raise damaged from None
