"""The collectives, and how each cuts its buffers into chunks."""

from ccl.errors import ArgumentError

COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
    "scan",
    "exclusive_scan",
    "barrier",
)
ROOTED = frozenset({"reduce", "broadcast", "gather", "scatter"})
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter", "scan", "exclusive_scan"})
CHUNK_PER_RANK = frozenset({"all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"})

_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES}


def collective_named(text: str, what: str) -> str:
    """The collective, however it is spelt: all_reduce, AllReduce, all-reduce."""
    letters = "".join(filter(str.isalnum, str(text).lower()))
    if letters not in _BY_LETTERS:
        raise ArgumentError(f"{what}: no collective {text!r}; there are {', '.join(COLLECTIVES)}")
    return _BY_LETTERS[letters]


def chunk_counts(
    collective: str, size: int, n_chunks: int, rank: int = 0, root: int = 0
) -> tuple[int, int]:
    """How many chunks the rank's INPUT and OUTPUT have; 0 for a buffer that it lacks."""
    at_root = rank == root
    match collective:
        case "all_gather":
            return 1, size
        case "gather":
            return 1, size if at_root else 0
        case "reduce_scatter":
            return size, 1
        case "scatter":
            return size if at_root else 0, 1
        case "all_to_all":
            return size, size
        case "reduce":
            return n_chunks, n_chunks if at_root else 0
        case "broadcast":
            return (n_chunks, 0) if at_root else (0, n_chunks)
        case "exclusive_scan":
            return n_chunks, n_chunks if rank else 0
    return n_chunks, n_chunks
