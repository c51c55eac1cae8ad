/* Queues by a key of two words. Every operation takes the same time however much is queued. */
#ifndef CCL_INDEX_H
#define CCL_INDEX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CONTAINER_OF(pointer, Type, field) ((Type *)((char *)(pointer) - offsetof(Type, field)))

/* Part of whatever is queued. The nodes of one queue form a ring; outside one, `next` is NULL. */
typedef struct Node {
    struct Node *next, *previous;
} Node;

typedef struct {
    int64_t scope; /* Such as a peer, or a communicator. */
    uint64_t tag;
} IndexKey;

typedef struct {
    IndexKey key;
    Node *first; /* NULL if the bucket is free. */
} Bucket;

/* All zeros is an empty one. */
typedef struct {
    Bucket *buckets;
    size_t capacity, n_keys;
} Index;

Node *index_first(const Index *, IndexKey);
bool index_push(Index *, IndexKey, Node *); /* False if out of memory. */
void index_remove(Index *, IndexKey, Node *);
void index_clear(Index *);
/* Move `*at` on to a bucket with a key, unless it is at one. False past the last. After removing
 * that key, look at the same bucket again. */
bool index_next(const Index *, size_t *at, IndexKey *);

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    uint64_t mixed = (hash ^ value) * 0x9E3779B97F4A7C15u + 1;
    return mixed ^ mixed >> 29;
}

#endif
