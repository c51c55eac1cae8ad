"""How ranks find and watch each other.

Every rank checks in at a *root*, a small server whose address and key are in the unique id. The
root answers all of them alike: with the table of ranks, or with a *verdict*, which is an error.

    unique_id, ids, tokens   what an id holds, and where ids and their secrets come from
    environment              the rank, the size and the id, from a launcher's variables
    checkin, connection      a rank's side of the check-in
    root, hosting            the root's socket and thread, and the roots that this process runs
    server, registry         what the root does with each message, free of I/O
    table, delivery, relay   the table of ranks, and how it reaches them
    protocol, sockets        the messages, and the ZeroMQ sockets that carry them
    address, interfaces      host names, routes and network interfaces
    control/                 messages and liveness between ranks, once they have met
"""
