/* Interrupts a restartable copy at a page of its source, and there lets it go on or calls it off.
 */
#include "../../src/ccl/transports/c/restartable.h"

#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE_BYTES = 4096, BUFFER_BYTES = 8 * PAGE_BYTES, TRAP_AT = 4 * PAGE_BYTES };

static _Alignas(PAGE_BYTES) char source[BUFFER_BYTES], target[BUFFER_BYTES];
static atomic_size_t permission;
static volatile size_t permission_after_trap;
static volatile int n_traps;

static void on_trap(int number) {
    (void)number;
    n_traps++;
    permission = permission_after_trap;
    memset(target, 0, permission ? 0 : BUFFER_BYTES); /* As the owner would use it again. */
    mprotect(source + TRAP_AT, PAGE_BYTES, PROT_READ | PROT_WRITE);
}

static bool is_untouched(size_t start, size_t end) {
    while (start < end && !target[start])
        start++;
    return start == end;
}

static void check(CopyKind kind, size_t to, size_t from, size_t nbytes, bool goes_on) {
    memset(target, 0, BUFFER_BYTES);
    permission = 1;
    permission_after_trap = goes_on;
    n_traps = 0;
    mprotect(source + TRAP_AT, PAGE_BYTES, PROT_NONE);
    assert(copy_restartably(kind, target + to, source + from, nbytes, &permission) == goes_on);
    assert(n_traps == (from + nbytes > TRAP_AT));
    assert(is_untouched(0, to) && is_untouched(goes_on ? to + nbytes : to, BUFFER_BYTES));
    assert(!goes_on || !memcmp(target + to, source + from, nbytes));
}

/* With -flto the copy is inlined here, while the compiler holds a vector in a register. */
#ifdef __x86_64__
__attribute__((target("avx2"), flatten, noinline))
#endif
static void check_registers(void) {
    static volatile double __attribute__((vector_size(32))) numbers = {1, 2, 3, 4};
    __auto_type kept = numbers;
    permission = 1;
    copy_restartably(COPY_CACHED, target, source, PAGE_BYTES, &permission);
    numbers += kept;
    assert(numbers[3] == 8);
}

int main(void) {
    if (!can_copy_restartably())
        return puts("unavailable") < 0;
    signal(SIGSEGV, on_trap);
    for (size_t i = 0; i < BUFFER_BYTES; i++)
        source[i] = 1 + i * 31 % 251;
    for (CopyKind kind = COPY_CACHED; kind <= COPY_BY_LIBC; kind++)
        for (size_t to = 0; to < 130; to++) {
            check(kind, to, to * 7, MIN_RESTARTABLE_BYTES + to * 3, true);
            check(kind, to, to * 5, 6 * PAGE_BYTES + to * 3, true);
            check(kind, to, to * 5, 6 * PAGE_BYTES + to * 3, false);
        }
    check_registers();
    puts("checked");
}
