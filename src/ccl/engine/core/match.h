/* Pairs receives with messages, each in the order of its coming.
 *
 * A receive is queued once, under the sender and tag that it names. A message is queued under
 * every key that a receive of it could name. So neither side ever searches. */
#ifndef CCL_MATCH_H
#define CCL_MATCH_H

#include "engine.h"

enum { BY_BOTH, FROM_ANY = 1, OF_ANY_TAG = 2, N_KEYS = 4 }; /* The last is the sum of those two. */

/* A message, or the offer of one, that came before its receive. Or the description of some. */
struct Arrival {
    Node nodes[N_KEYS];
    Port *port;
    Header header;
    uint64_t tag;         /* The header's, until a probe reserves it under one of its own. */
    Arrival *description; /* Or NULL. */
    size_t n_users;       /* Of a description. */
    alignas(8) char payload[];
};

/* These three give what was waiting, now matched, or else NULL. */
Run *take_receive(Matcher *, int sender, uint64_t tag);
Run *take_probe(Matcher *, int sender, uint64_t tag);
Arrival *find_arrival(Matcher *, Run *receive); /* It stays queued. */

/* These three are false if out of memory, and it is then not queued. */
bool keep_receive(Matcher *, Run *receive);
bool keep_arrival(Matcher *, Arrival *);
bool reserve_arrival(Matcher *, Arrival *); /* Only a receive of its new tag can take it. */

void forget_receive(Matcher *, Run *receive);
void forget_arrival(Matcher *, Arrival *);
void free_arrival(Arrival *); /* Or drop a use of a description. It may be NULL. */
void free_matcher(Matcher *);

#endif
