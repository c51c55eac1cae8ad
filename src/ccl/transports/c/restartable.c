#include "restartable.h"

#ifdef __x86_64__
#include <stdint.h>

/* Where glibc has registered each thread. Weak, so that one build also loads with an older one. */
extern const ptrdiff_t __rseq_offset __attribute__((weak, visibility("default")));
extern const unsigned __rseq_size __attribute__((weak, visibility("default")));

/* The start of the kernel's `struct rseq`. */
typedef struct {
    int32_t cpu_id_start, cpu_id;
    uint64_t sequence;
} Registration;

static Registration *registration(void) {
    char *thread;
    __asm__("mov %%fs:0, %0" : "=r"(thread));
    return (Registration *)(thread + __rseq_offset);
}

bool can_copy_restartably(void) {
    return &__rseq_size && __rseq_size && registration()->cpu_id >= 0 &&
           __builtin_cpu_supports("avx2");
}

// clang-format off
#define COPY_LINE(store, index) \
    "vmovdqu (%[from]" index "), %%ymm0\n" \
    "vmovdqu 32(%[from]" index "), %%ymm1\n" \
    store " %%ymm0, (%[to]" index ")\n" \
    store " %%ymm1, 32(%[to]" index ")\n"

#define COPY_ALIGNED_LINES(store) \
    "jmp 2f\n" \
    ".p2align 5\n" \
    "1:\n" COPY_LINE(store, ",%[at]") \
    "add $64, %[at]\n" \
    "2: cmp %[last], %[at]\n" \
    "jb 1b\n"
// clang-format on

/* Every store is inside the sequence. Registers survive a restart, so it goes on where it was. In
 * the loops, the first and the last line may be unaligned, and overlap the others. */
bool copy_restartably(CopyKind kind, char *to, const char *from, size_t nbytes,
                      const atomic_size_t *permission) {
    size_t at = -(uintptr_t)to % 64, last = nbytes - 64, is_done;
    // clang-format off
    __asm__ volatile(
        ".pushsection .data.rel.ro, \"aw\"\n"
        ".balign 32\n"
        ".Lsequence%=: .long 0, 0\n" /* A `struct rseq_cs`. */
        ".quad .Lstart%=, .Lend%= - .Lstart%=, .Lrestart%=\n"
        ".popsection\n"
        "jmp .Lrestart%=\n"
        ".byte 0x0f, 0xb9, 0x3d\n" /* With glibc's signature, an instruction that traps. */
        ".long 0x53053053\n"
        ".Lrestart%=: lea .Lsequence%=(%%rip), %[is_done]\n"
        "mov %[is_done], %[sequence]\n"
        ".Lstart%=: mov %[permission], %[is_done]\n"
        "test %[is_done], %[is_done]\n"
        "jz .Lend%=\n"
        "cmp %[by_libc], %[kind]\n"
        "jne .Lloops%=\n"
        "rep movsb\n" /* As memcpy would, which cannot be called from here. */
        "jmp .Lend%=\n"
        ".Lloops%=: cmp %[streaming], %[kind]\n"
        "jne .Lcached%=\n"
        COPY_ALIGNED_LINES("vmovntdq")
        "sfence\n" /* A release store does not order streaming stores; this does. */
        ".Lcached%=:\n"
        COPY_ALIGNED_LINES("vmovdqa")
        COPY_LINE("vmovdqu", "")
        COPY_LINE("vmovdqu", ",%[last]")
        ".Lend%=: movq $0, %[sequence]\n"
        "vzeroupper\n"
        : [to] "+&D"(to), [from] "+&S"(from), "+&c"(nbytes), [at] "+&r"(at),
          [is_done] "=&r"(is_done), [sequence] "=m"(registration()->sequence)
        : [last] "r"(last), [permission] "m"(*permission), [kind] "r"(kind),
          [by_libc] "i"(COPY_BY_LIBC), [streaming] "i"(COPY_STREAMING)
        : "memory", "cc", "xmm0", "xmm1", /* `vzeroupper` changes the others. */
          "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12",
          "xmm13", "xmm14", "xmm15");
    // clang-format on
    return is_done;
}

#else

bool can_copy_restartably(void) {
    return false;
}

bool copy_restartably(CopyKind kind, char *to, const char *from, size_t nbytes,
                      const atomic_size_t *permission) {
    (void)kind, (void)to, (void)from, (void)nbytes, (void)permission;
    return false;
}

#endif
