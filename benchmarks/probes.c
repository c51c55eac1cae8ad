/* What this machine allows two processes on two cores, with no library in the way.
 * Build and run it with `python benchmarks/probes.py`. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "copy.h"

enum { LARGEST_BYTES = 128 << 20, N_BATCHES = 5 };

static struct {
    struct {
        alignas(128) atomic_ulong count;
    } turns[2];
    alignas(4096) char buffers[2][LARGEST_BYTES];
} *shared;
static int me, connection;
static pid_t peer;
static char *own[2];

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Both processes leave together. Sequentially consistent: it orders all before and all after. */
static void meet(void) {
    static unsigned long count;
    atomic_store(&shared->turns[me].count, ++count);
    while (atomic_load(&shared->turns[!me].count) < count) {
    }
}

static void exchange_flags(size_t nbytes) {
    (void)nbytes;
    meet();
}

static void copy_own(size_t nbytes) {
    for (size_t at = 0; at < nbytes; at += 64 << 10) /* In pieces, which libc does not stream. */
        memcpy(own[1] + at, own[0] + at, 64 << 10);
}

static void stream_own(size_t nbytes) {
    streaming_copy(own[1], own[0], nbytes);
}

/* Each copies what the other has just written: the least that a transfer of new data costs. */
static void copy_fresh(size_t nbytes) {
    static int turn;
    char *halves[] = {shared->buffers[turn], shared->buffers[!turn]};
    size_t half_bytes = nbytes / 2, at = me * half_bytes, from = !me * half_bytes;
    (nbytes > 4 << 20 ? streaming_copy : cached_copy)(halves[1] + at, halves[0] + from, half_bytes);
    turn = !turn;
    meet();
}

static void pull(size_t nbytes) {
    if (process_vm_readv(peer, &(struct iovec){own[1], nbytes}, 1, &(struct iovec){own[0], nbytes},
                         1, 0) < 0)
        perror("process_vm_readv");
    meet();
}

static void move_over_tcp(size_t n_to_send, size_t n_to_receive) {
    for (size_t sent = 0, received = 0; sent < n_to_send || received < n_to_receive;) {
        size_t most = n_to_send - sent < 256 << 10 ? n_to_send - sent : 256 << 10;
        ssize_t moved = most ? send(connection, own[0] + sent, most, MSG_DONTWAIT) : 0;
        sent += moved > 0 ? moved : 0;
        if (received < n_to_receive && (moved = recv(connection, own[1] + received,
                                                     n_to_receive - received, MSG_DONTWAIT)) > 0)
            received += moved;
    }
}

static void tcp_one_way(size_t nbytes) {
    static int turn;
    turn = !turn;
    move_over_tcp(turn == me ? nbytes : 0, turn == me ? 0 : nbytes);
}

static void tcp_both_ways(size_t nbytes) {
    move_over_tcp(nbytes, nbytes);
}

static int compare(const void *left, const void *right) {
    return *(const double *)left < *(const double *)right ? -1 : 1;
}

static void report(const char *label, void (*probe)(size_t), size_t least_bytes,
                   size_t most_bytes) {
    static const size_t sizes[] = {8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, LARGEST_BYTES};
    if (!me)
        printf("%-34s", label);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (sizes[i] < least_bytes || sizes[i] > most_bytes) {
            if (!me)
                printf("%9s", "");
            continue;
        }
        double means_us[N_BATCHES];
        size_t n_calls = 2 + (64 << 20) / (sizes[i] + (32 << 10)) / 2 * 2;
        for (int batch = 0; batch < N_BATCHES; batch++) {
            meet();
            double began = now_us();
            for (size_t call = 0; call < n_calls; call++)
                probe(sizes[i]);
            means_us[batch] = (now_us() - began) / n_calls;
        }
        qsort(means_us, N_BATCHES, sizeof *means_us, compare);
        if (!me)
            printf(means_us[N_BATCHES / 2] < 100 ? "%9.2f" : "%9.0f", means_us[N_BATCHES / 2]);
    }
    if (!me)
        printf("\n");
}

static void take_own_core(void) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int core = 0, n_seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && n_seen++ == me)
            CPU_SET(core, &one);
    if (CPU_COUNT(&allowed) < 2 || sched_setaffinity(0, sizeof one, &one) < 0) {
        fprintf(stderr, "the probes need two cores\n");
        exit(1);
    }
}

static void start_peer(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, sizeof address) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, (void *)&address, &(socklen_t){sizeof address}) < 0 ||
        connect(connection, (void *)&address, sizeof address) < 0 || (peer = fork()) < 0) {
        perror("cannot start the second process");
        exit(1);
    }
    if ((me = !peer)) {
        peer = getppid();
        connection = accept(listener, NULL, NULL);
    }
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

int main(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 2; i++) /* Before the fork, so that the addresses are the same in both. */
        madvise(own[i] = aligned_alloc(2 << 20, LARGEST_BYTES), LARGEST_BYTES, MADV_HUGEPAGE);
    start_peer();
    take_own_core();
    memset(own[0], 1, LARGEST_BYTES);
    memset(own[1], 1, LARGEST_BYTES);
    if (!me)
        printf("%-34s%9s%9s%9s%9s%9s%9s\n", "microseconds, both cores at work", "8 B", "1 KiB",
               "64 KiB", "1 MiB", "16 MiB", "128 MiB");
    report("exchange of flags", exchange_flags, 8, 8);
    report("each copies its own", copy_own, 64 << 10, LARGEST_BYTES);
    report("the same, with streaming stores", stream_own, 64 << 10, LARGEST_BYTES);
    report("each copies half, just written", copy_fresh, 1 << 10, LARGEST_BYTES);
    report("each pulls, by process_vm_readv", pull, 1 << 10, LARGEST_BYTES);
    report("TCP on loopback, one way", tcp_one_way, 8, LARGEST_BYTES);
    report("TCP on loopback, both ways", tcp_both_ways, 8, LARGEST_BYTES);
    meet();
    return me ? 0 : wait(NULL) < 0;
}
