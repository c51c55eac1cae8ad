/* Lets the lender of a message write its end straight into the reader's target, while the reader
 * copies its beginning. So both cores work where data flows one way.
 *
 * A target must never be written once its call has failed, even by a lender that was stopped at
 * that moment. So the lender writes only by one system call, and the kernel takes the range for it
 * from the reader's invitation, which the reader can empty. */
#ifndef CCL_SHM_INVITATION_H
#define CCL_SHM_INVITATION_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef enum {
    INVITATION_NONE = 0,
    INVITATION_OPEN = -1,
    INVITATION_WRITTEN = -2,
    INVITATION_REFUSED = -3, /* By the kernel. */
    INVITATION_ACCEPTED = 1, /* Or more: it is stored as the id of the thread that writes. */
} InvitationState;

/* In shared memory. */
typedef struct {
    struct { /* A `struct iovec`, which only the reader writes. */
        char *_Atomic start;
        atomic_size_t nbytes;
    } range;
    atomic_int state;
} Invitation;

/* ---- For the reader ---- */

/* Whether `revoke_invitation` could tell what this process's threads are doing. */
bool may_invite(pid_t lender);
void invite(Invitation *, char *start, size_t nbytes);
/* End it, and say what came of it; but one that is ACCEPTED goes on. */
InvitationState settle_invitation(Invitation *);
/* Afterwards the range is never written. It waits only for a system call that is under way. */
void revoke_invitation(Invitation *, pid_t lender);

/* ---- For the lender ---- */

/* NONE if there is none, else WRITTEN or REFUSED. */
InvitationState accept_invitation(Invitation *, pid_t reader, const char *payload, size_t nbytes);

#endif
