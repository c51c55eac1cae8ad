#include "match.h"

#include <stdlib.h>

static IndexKey key_of_message(int sender, uint64_t tag, int which) {
    return (IndexKey){which & FROM_ANY ? ANY_PEER : sender, which & OF_ANY_TAG ? ANY_TAG : tag};
}

static IndexKey key_of_arrival(const Arrival *arrival, int which) {
    return key_of_message(arrival->port->peer, arrival->tag, which);
}

static IndexKey key_of_receive(const Run *receive) {
    return (IndexKey){receive->port ? receive->port->peer : ANY_PEER, receive->tag};
}

static int wildcards_of(const Run *receive) {
    return (receive->port ? 0 : FROM_ANY) | (receive->tag == ANY_TAG ? OF_ANY_TAG : 0);
}

static Index *index_of(Matcher *matcher, const Run *receive) {
    return is_probe(receive) ? &matcher->probing : &matcher->posted;
}

/* ---- Receives and probes ---- */

bool keep_receive(Matcher *matcher, Run *receive) {
    receive->ticket = ++matcher->n_posted;
    if (!index_push(index_of(matcher, receive), key_of_receive(receive), &receive->node))
        return false;
    matcher->n_from_any += !receive->port;
    matcher->n_of_any_tag += receive->tag == ANY_TAG;
    return true;
}

void forget_receive(Matcher *matcher, Run *receive) {
    if (!receive->node.next)
        return;
    index_remove(index_of(matcher, receive), key_of_receive(receive), &receive->node);
    matcher->n_from_any -= !receive->port;
    matcher->n_of_any_tag -= receive->tag == ANY_TAG;
}

static Run *take_oldest(Matcher *matcher, const Index *index, int sender, uint64_t tag) {
    while (index->n_keys) {
        int unused =
            (matcher->n_from_any ? 0 : FROM_ANY) | (matcher->n_of_any_tag ? 0 : OF_ANY_TAG);
        Run *oldest = NULL;
        for (int which = 0; which < N_KEYS; which++) {
            Node *node =
                which & unused ? NULL : index_first(index, key_of_message(sender, tag, which));
            if (node && (!oldest || CONTAINER_OF(node, Run, node)->ticket < oldest->ticket))
                oldest = CONTAINER_OF(node, Run, node);
        }
        if (oldest)
            forget_receive(matcher, oldest);
        if (!oldest || claim_receive(oldest))
            return oldest;
    }
    return NULL;
}

Run *take_receive(Matcher *matcher, int sender, uint64_t tag) {
    return take_oldest(matcher, &matcher->posted, sender, tag);
}

Run *take_probe(Matcher *matcher, int sender, uint64_t tag) {
    return take_oldest(matcher, &matcher->probing, sender, tag);
}

/* ---- Arrivals ---- */

void forget_arrival(Matcher *matcher, Arrival *arrival) {
    for (int which = 0; which < N_KEYS; which++)
        if (arrival->nodes[which].next)
            index_remove(&matcher->arrived, key_of_arrival(arrival, which), &arrival->nodes[which]);
}

bool keep_arrival(Matcher *matcher, Arrival *arrival) {
    for (int which = 0; which < N_KEYS; which++)
        if (!index_push(&matcher->arrived, key_of_arrival(arrival, which),
                        &arrival->nodes[which])) {
            forget_arrival(matcher, arrival);
            return false;
        }
    return true;
}

bool reserve_arrival(Matcher *matcher, Arrival *arrival) {
    forget_arrival(matcher, arrival);
    arrival->tag = FIRST_RESERVED_TAG - matcher->n_reserved++;
    return index_push(&matcher->arrived, key_of_arrival(arrival, BY_BOTH), arrival->nodes);
}

Arrival *find_arrival(Matcher *matcher, Run *receive) {
    Node *node = index_first(&matcher->arrived, key_of_receive(receive));
    return node && claim_receive(receive)
               ? CONTAINER_OF(node - wildcards_of(receive), Arrival, nodes)
               : NULL;
}

void free_arrival(Arrival *arrival) {
    if (!arrival || --arrival->n_users)
        return;
    free_arrival(arrival->description);
    free(arrival);
}

void free_matcher(Matcher *matcher) {
    IndexKey key;
    for (size_t at = 0; index_next(&matcher->arrived, &at, &key); at++) {
        if (key.scope == ANY_PEER || key.tag == ANY_TAG) /* Each is in one queue of the others. */
            continue;
        Node *first = index_first(&matcher->arrived, key);
        first->previous->next = NULL;
        for (Node *node = first, *next; node; node = next) {
            next = node->next;
            free_arrival(CONTAINER_OF(node, Arrival, nodes));
        }
    }
    index_clear(&matcher->arrived);
    index_clear(&matcher->posted);
    index_clear(&matcher->probing);
}
