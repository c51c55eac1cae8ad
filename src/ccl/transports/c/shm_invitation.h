/* Lets the sender of a message write it, or its end, straight into the reader's target.
 *
 * A target must never be written once its call has failed, even by a sender that was stopped at
 * that moment. So the reader can empty its invitation, and a sender writes in one of two ways that
 * both notice: by a restartable copy if it has mapped the target, and else by one system call, for
 * which the kernel takes the range from the invitation. */
#ifndef CCL_SHM_INVITATION_H
#define CCL_SHM_INVITATION_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "copy.h"

typedef enum {
    INVITATION_NONE = 0,
    INVITATION_OPEN = -1,
    INVITATION_WRITTEN = -2,
    INVITATION_REFUSED = -3,
    INVITATION_ACCEPTED = 1, /* Or more: it is stored as the id of the thread that writes. */
} InvitationState;

/* What else a sender needs to know of the range. It is fixed while the invitation lasts. */
typedef struct {
    uint64_t segment_id; /* 0 if it lies in none. */
    uint64_t offset_bytes;
    CopyKind copy;
} Whereabouts;

/* In shared memory. */
typedef struct {
    struct { /* A `struct iovec`, which only the reader writes. */
        char *_Atomic start;
        atomic_size_t nbytes;
    } range;
    Whereabouts where;
    atomic_int state;
} Invitation;

/* ---- For the reader ---- */

/* Whether `revoke_invitation` could tell what this process's threads are doing. */
bool may_invite(pid_t sender);
void invite(Invitation *, char *start, size_t nbytes, Whereabouts);
InvitationState look_at_invitation(Invitation *);
/* End it, and say what came of it; but one that is ACCEPTED goes on. */
InvitationState settle_invitation(Invitation *);
/* Afterwards the range is never written. It waits only for a write that is under way. */
void revoke_invitation(Invitation *, pid_t sender);

/* ---- For the sender ---- */

/* How many bytes it is for; 0 unless it is open. */
size_t invited_bytes(Invitation *);
/* False if it has just ended. Otherwise one of the next two must follow. */
bool accept_invitation(Invitation *);
bool write_mapped(Invitation *, char *target, const char *source, size_t nbytes);
bool write_by_kernel(Invitation *, pid_t reader, const char *source, size_t nbytes);

#endif
