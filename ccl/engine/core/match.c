#include "match.h"

#include <stdlib.h>

static IndexKey key_of_message(int sender, uint64_t tag, int which) {
    return (IndexKey){which == FROM_ANY ? ANY_PEER : sender, tag};
}

static IndexKey key_of_arrival(const Arrival *arrival, int which) {
    return key_of_message(arrival->port->peer, arrival->header.word, which);
}

static IndexKey key_of_receive(const Run *receive) {
    return (IndexKey){receive->port ? receive->port->peer : ANY_PEER, receive->tag};
}

static bool claim(Run *receive) {
    int expected = UNCLAIMED; /* Relaxed: it orders nothing, and only picks one winner. */
    return atomic_compare_exchange_strong_explicit(&receive->claim, &expected, MATCHED,
                                                   memory_order_relaxed, memory_order_relaxed);
}

bool keep_receive(Matcher *matcher, Run *receive) {
    receive->ticket = ++matcher->n_posted;
    if (!index_push(&matcher->posted, key_of_receive(receive), &receive->node))
        return false;
    matcher->n_from_any += !receive->port;
    return true;
}

void forget_receive(Matcher *matcher, Run *receive) {
    if (!receive->node.next)
        return;
    index_remove(&matcher->posted, key_of_receive(receive), &receive->node);
    matcher->n_from_any -= !receive->port;
}

Run *take_receive(Matcher *matcher, int sender, uint64_t tag) {
    for (;;) {
        Run *oldest = NULL;
        for (int which = 0; which < (matcher->n_from_any ? N_KEYS : FROM_ANY); which++) {
            Node *node = index_first(&matcher->posted, key_of_message(sender, tag, which));
            if (node && (!oldest || CONTAINER_OF(node, Run, node)->ticket < oldest->ticket))
                oldest = CONTAINER_OF(node, Run, node);
        }
        if (oldest)
            forget_receive(matcher, oldest);
        if (!oldest || claim(oldest))
            return oldest;
    }
}

static void forget_arrival(Matcher *matcher, Arrival *arrival, int n_keys) {
    for (int which = 0; which < n_keys; which++)
        index_remove(&matcher->arrived, key_of_arrival(arrival, which), &arrival->nodes[which]);
}

bool keep_arrival(Matcher *matcher, Arrival *arrival) {
    for (int which = 0; which < N_KEYS; which++)
        if (!index_push(&matcher->arrived, key_of_arrival(arrival, which),
                        &arrival->nodes[which])) {
            forget_arrival(matcher, arrival, which);
            return false;
        }
    return true;
}

Arrival *take_arrival(Matcher *matcher, Run *receive) {
    Node *node = index_first(&matcher->arrived, key_of_receive(receive));
    if (!node || !claim(receive))
        return NULL;
    Arrival *arrival = CONTAINER_OF(node - (receive->port ? BY_SENDER : FROM_ANY), Arrival, nodes);
    forget_arrival(matcher, arrival, N_KEYS);
    return arrival;
}

void free_matcher(Matcher *matcher) {
    IndexKey key;
    for (size_t at = 0; index_next(&matcher->arrived, &at, &key); at++) {
        if (key.scope != ANY_PEER) /* Each is in one such queue. */
            continue;
        Node *first = index_first(&matcher->arrived, key);
        first->previous->next = NULL;
        for (Node *node = first, *next; node; node = next) {
            next = node->next;
            free(CONTAINER_OF(node - FROM_ANY, Arrival, nodes));
        }
    }
    index_clear(&matcher->arrived);
    index_clear(&matcher->posted);
}
