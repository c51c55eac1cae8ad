"""Which processes of a table share a host, so that they can reach each other's Unix sockets.

What the kernel says of itself will not do. Machines cloned from one snapshot say the same, and
processes of one gVisor sandbox do not. But each process has really connected to the root, and two
whose routes to it begin at one address, and which listen on one address, are on one host or could
never meet. The kernel is believed only where the addresses bear it out.
"""

import dataclasses
from collections.abc import Sequence

from ccl.bootstrap.control.contact import Contact


def locate(
    contacts: Sequence[Contact], whereabouts: Sequence[Sequence[str]], own_index: int
) -> tuple[list[Contact], list[int]]:
    """The contacts as this process should use them, and for each a number that stands for its host.

    `whereabouts` is what `address.whereabouts` gave each. Every process gets the same numbers.
    """
    first_by_sign: dict[tuple[str, str], int] = {}
    hosts = []
    for index, (contact, (source, interfaces)) in enumerate(
        zip(contacts, whereabouts, strict=True)
    ):
        # Processes of one host may listen on different interfaces, or take different routes.
        signs = (source, contact.ip), (source, contact.network), (interfaces, contact.network)
        host = next((first_by_sign[sign] for sign in signs if sign in first_by_sign), index)
        for sign in signs:
            first_by_sign.setdefault(sign, host)
        hosts.append(host)
    located = [
        dataclasses.replace(contact, is_local=host == hosts[own_index])
        for contact, host in zip(contacts, hosts, strict=True)
    ]
    return located, hosts
