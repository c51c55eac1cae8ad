/* A link through a memory file that both ranks map: one queue of slots each way. */
#ifndef CCL_SHM_H
#define CCL_SHM_H

#include <sys/types.h>

#include "link.h"

/* A rank's link to itself is LOOPBACK: it reads the queue that it writes. */
typedef enum { SIDE_FIRST, SIDE_SECOND, SIDE_LOOPBACK } Side;

size_t shm_file_bytes(void);
size_t shm_board_bytes(void);

/* `memory` and the boards start as zeros and outlive the link, as does the peer's `doorbell`.
 * `peer_pid` is 0 if we cannot name the peer's process. NULL if out of memory. */
Link *shm_link_new(char *memory, char *board, char *peer_board, Side side, int doorbell,
                   pid_t peer_pid);

/* Answer LINK_NEEDS_MAPPING, from any thread. With NULL, the peer is asked for copies instead. */
void shm_provide_segment(Link *, const char *start, size_t nbytes);

#endif
