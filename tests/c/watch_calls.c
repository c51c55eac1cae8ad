/* Preloaded into a rank, it notes some system calls as files in $CALLS, and can hold a write up. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { SET_PTRACER = 0x59616d61 };

static void note(const char *what, long number) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%ld", getenv("CALLS"), what, number);
    close(open(path, O_CREAT | O_WRONLY, 0600));
}

int prctl(int option, long first, long second, long third, long fourth) {
    if (option == SET_PTRACER)
        note("ptracer", first);
    return syscall(SYS_prctl, option, first, second, third, fourth);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *here, unsigned long n_here,
                          const struct iovec *there, unsigned long n_there, unsigned long flags) {
    const char *delay = getenv("DELAY") ? getenv("DELAY") : "";
    struct iovec taken = *there;
    note("entered", 0);
    if (!strcmp(delay, "stopped before the call")) {
        raise(SIGSTOP);
    } else if (!strcmp(delay, "slow in the call")) { /* The kernel has read the range by then. */
        there = &taken;
        usleep(500000); /* As at a fault on a remote file. */
    }
    ssize_t nbytes = syscall(SYS_process_vm_writev, pid, here, n_here, there, n_there, flags);
    note("left", nbytes > 0);
    return nbytes;
}

static void *trap;

static void on_trap(int number) {
    (void)number;
    note("entered", 0);
    raise(SIGSTOP);
    mprotect(trap, 1, PROT_READ | PROT_WRITE);
}

/* The process stops when it next touches this page. */
void stop_at(void *page) {
    signal(SIGSEGV, on_trap);
    mprotect(trap = page, 1, PROT_NONE);
}
