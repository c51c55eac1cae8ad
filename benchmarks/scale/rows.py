"""What a made-up rank tells the root, in the form and at the size of a real one's."""

import hashlib

from ccl.bootstrap import protocol
from ccl.bootstrap.control import Contact
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.table import Place
from ccl.comm.membership.init_job import check_config
from ccl.comm.table import own_entry

RANKS_PER_HOST = 8
AGREED = check_config(None).agreed


def check_in_of(name, rank, nranks, n_roots=1):
    host, noise = rank // RANKS_PER_HOST, hashlib.shake_128(b"%d" % rank).digest(64)
    ip, kernel = f"10.{host >> 16}.{host >> 8 & 255}.{host & 255}", f"{host:036d}"
    network, cores = f"{kernel}/4026531840", (0xFF << 8 * (rank % RANKS_PER_HOST)).to_bytes(8)
    contact = Contact(noise[:16], 100_000 + rank, 1000, network, ip, 40_000, noise[16:48])
    entry = protocol.pack(own_entry(contact, noise[48:]) | ({} if rank else {"nonce": 1 << 62}))
    place = Place(ip, f"{host:016x}", ip, network, "", kernel, cores, None, 0)
    who = [f"pid {contact.pid} on node{host:05d}", noise[:8].hex()]
    relay = ip, 40_001, b"\0" + noise[:5]
    details = AGREED, entry, place, relay, False, n_roots
    return protocol.pack([Kind.CHECK_IN, name, False, rank, nranks, who, *details])
