/* Links that share one socket. */
#ifndef CCL_TCP_H
#define CCL_TCP_H

#include "connection.h"

/* The socket and this process's doorbell are only borrowed. NULL if out of memory. */
Connection *tcp_connection_new(int socket, int doorbell);

#endif
