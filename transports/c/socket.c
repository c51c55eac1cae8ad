/* A socket as a stream of bytes. */
#include <errno.h>
#include <sys/socket.h>

#include "stream.h"

static ssize_t outcome(ssize_t result) {
    return result < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : result;
}

static ssize_t socket_write(void *stream, const struct iovec *parts, int n_parts) {
    int fd = (int)(intptr_t)stream, flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    if (n_parts == 1)
        return outcome(send(fd, parts->iov_base, parts->iov_len, flags));
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = n_parts};
    return outcome(sendmsg(fd, &message, flags));
}

static ssize_t socket_read(void *stream, char *target, size_t nbytes) {
    ssize_t got = recv((int)(intptr_t)stream, target, nbytes, MSG_DONTWAIT);
    if (got != 0)
        return outcome(got);
    errno = 0;
    return -1;
}

static void socket_describe_wait(void *stream, int wants, struct pollfd *wait) {
    wait->fd = (int)(intptr_t)stream;
    wait->events = (wants & WANT_READ ? POLLIN : 0) | (wants & WANT_WRITE ? POLLOUT : 0);
}

const StreamOps socket_ops = {socket_write, socket_read, socket_describe_wait};
