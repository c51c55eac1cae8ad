#include "shm_invitation.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "restartable.h"

_Static_assert(sizeof((Invitation *)0)->range == sizeof(struct iovec), "the kernel reads it");

enum { PATH_BYTES = 64, TEXT_BYTES = 128, LOOK_AGAIN_NS = 100000 };

/* Both processes and /proc must number threads alike. */
bool may_invite(pid_t sender) {
    char path[PATH_BYTES], own_pid[PATH_BYTES] = "";
    struct stat ours, theirs;
    snprintf(path, sizeof path, "/proc/%d/ns/pid", (int)sender);
    return readlink("/proc/self", own_pid, sizeof own_pid - 1) > 0 && atoi(own_pid) == getpid() &&
           !stat("/proc/self/ns/pid", &ours) && !stat(path, &theirs) &&
           ours.st_ino == theirs.st_ino;
}

void invite(Invitation *self, char *start, size_t nbytes, Whereabouts where) {
    self->where = where;
    atomic_store_explicit(&self->range.start, start, memory_order_relaxed);
    atomic_store_explicit(&self->range.nbytes, nbytes, memory_order_relaxed);
    /* Release: the range, and our earlier uses of the target, come before the sender's write. */
    atomic_store_explicit(&self->state, INVITATION_OPEN, memory_order_release);
}

InvitationState look_at_invitation(Invitation *self) {
    /* Acquire: pairs with the releases in `invite` and `conclude`. */
    int state = atomic_load_explicit(&self->state, memory_order_acquire);
    return state > 0 ? INVITATION_ACCEPTED : state;
}

InvitationState settle_invitation(Invitation *self) {
    int state = INVITATION_OPEN;
    /* Acquire on failure: the sender's write comes before our use of the target. */
    if (!atomic_compare_exchange_strong(&self->state, &state, INVITATION_NONE) && state > 0)
        return INVITATION_ACCEPTED;
    return state;
}

/* The start of one of a thread's files in /proc, or "". False if the thread is gone. */
static bool read_about(pid_t process, pid_t thread, const char *name, char text[TEXT_BYTES]) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", (int)process, (int)thread, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool is_gone = file < 0 && (errno == ENOENT || errno == ESRCH);
    ssize_t nbytes = file < 0 ? 0 : read(file, text, TEXT_BYTES - 1);
    text[nbytes > 0 ? nbytes : 0] = 0;
    if (file >= 0)
        close(file);
    return !is_gone;
}

/* A thread that is stopped or frozen looks at the range again before it writes. One that sleeps may
 * be in the system call, at a fault. */
static bool may_be_writing(pid_t process, pid_t thread) {
    char text[TEXT_BYTES];
    if (!read_about(process, thread, "stat", text))
        return false;
    const char *name_end = strrchr(text, ')');
    if (name_end && name_end[1] && name_end[2] && strchr("TtZX", name_end[2]))
        return false;
    read_about(process, thread, "wchan", text);
    return !strstr(text, "refrigerator") && !strstr(text, "freezer") && !strstr(text, "get_signal");
}

void revoke_invitation(Invitation *self, pid_t sender) {
    /* Sequentially consistent, all: a write that begins after these looks finds the range empty. */
    atomic_store(&self->range.nbytes, 0);
    while (settle_invitation(self) == INVITATION_ACCEPTED &&
           may_be_writing(sender, atomic_load(&self->state)))
        nanosleep(&(struct timespec){.tv_nsec = LOOK_AGAIN_NS}, NULL);
}

size_t invited_bytes(Invitation *self) {
    if (look_at_invitation(self) != INVITATION_OPEN)
        return 0;
    return atomic_load_explicit(&self->range.nbytes, memory_order_relaxed); /* After the look. */
}

static _Thread_local pid_t this_thread; /* The system call costs a twentieth of a short message. */

static void forget_this_thread(void) {
    this_thread = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_this_thread);
}

bool accept_invitation(Invitation *self) {
    if (!this_thread)
        this_thread = syscall(SYS_gettid);
    /* Sequentially consistent: a revocation either sees us, or has emptied the range by now. */
    return atomic_compare_exchange_strong(&self->state, &(int){INVITATION_OPEN}, this_thread);
}

static bool conclude(Invitation *self, bool is_written) {
    /* Release: our write comes before the reader's use of the target. */
    atomic_store_explicit(&self->state, is_written ? INVITATION_WRITTEN : INVITATION_REFUSED,
                          memory_order_release);
    return is_written;
}

bool write_mapped(Invitation *self, char *target, const char *source, size_t nbytes) {
    return conclude(
        self, copy_restartably(self->where.copy, target, source, nbytes, &self->range.nbytes));
}

bool write_by_kernel(Invitation *self, pid_t reader, const char *source, size_t nbytes) {
    const struct iovec here = {(char *)source, nbytes}, *there = (struct iovec *)&self->range;
    return conclude(self,
                    reader && process_vm_writev(reader, &here, 1, there, 1, 0) == (ssize_t)nbytes);
}
