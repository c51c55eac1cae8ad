/* A hash table with linear probing, at most half full. */
#include "index.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 16, MOST_IDLE_CAPACITY = 1024 };

static size_t home_of(const Index *index, IndexKey key) {
    return mix(mix(0, key.tag), key.scope) & (index->capacity - 1);
}

/* The key's bucket, or the free one that it would get. */
static Bucket *bucket_for(const Index *index, IndexKey key) {
    for (size_t at = home_of(index, key);; at = (at + 1) & (index->capacity - 1)) {
        Bucket *bucket = &index->buckets[at];
        if (!bucket->first || (bucket->key.scope == key.scope && bucket->key.tag == key.tag))
            return bucket;
    }
}

static bool grow(Index *index) {
    size_t capacity = index->capacity ? 2 * index->capacity : FIRST_CAPACITY;
    Index grown = {calloc(capacity, sizeof(Bucket)), capacity, index->n_keys};
    if (!grown.buckets)
        return false;
    for (size_t at = 0; at < index->capacity; at++)
        if (index->buckets[at].first)
            *bucket_for(&grown, index->buckets[at].key) = index->buckets[at];
    free(index->buckets);
    *index = grown;
    return true;
}

/* Move up the keys that had to pass this bucket, so that no probe ends before it finds its own. */
static void free_bucket(Index *index, Bucket *bucket) {
    size_t mask = index->capacity - 1, hole = bucket - index->buckets;
    for (size_t at = (hole + 1) & mask; index->buckets[at].first; at = (at + 1) & mask)
        if (((at - home_of(index, index->buckets[at].key)) & mask) >= ((at - hole) & mask)) {
            index->buckets[hole] = index->buckets[at];
            hole = at;
        }
    index->buckets[hole].first = NULL;
    if (!--index->n_keys && index->capacity > MOST_IDLE_CAPACITY)
        index_clear(index);
}

Node *index_first(const Index *index, IndexKey key) {
    return index->n_keys ? bucket_for(index, key)->first : NULL;
}

bool index_push(Index *index, IndexKey key, Node *node) {
    if (2 * index->n_keys >= index->capacity && !grow(index))
        return false;
    Bucket *bucket = bucket_for(index, key);
    if (bucket->first) {
        *node = (Node){bucket->first, bucket->first->previous};
        node->next->previous = node->previous->next = node;
    } else {
        *node = (Node){node, node};
        *bucket = (Bucket){key, node};
        index->n_keys++;
    }
    return true;
}

void index_remove(Index *index, IndexKey key, Node *node) {
    Bucket *bucket = bucket_for(index, key);
    if (node->next == node) {
        free_bucket(index, bucket);
    } else {
        node->next->previous = node->previous;
        node->previous->next = node->next;
        if (bucket->first == node)
            bucket->first = node->next;
    }
    node->next = NULL;
}

void index_clear(Index *index) {
    free(index->buckets);
    *index = (Index){0};
}

bool index_next(const Index *index, size_t *at, IndexKey *key) {
    while (*at < index->capacity && !index->buckets[*at].first)
        ++*at;
    if (*at < index->capacity)
        *key = index->buckets[*at].key;
    return *at < index->capacity;
}
