/* Pairs receives with messages, each in the order of its coming.
 *
 * A receive is queued once, under the sender and tag that it names. A message is queued under
 * every key that a receive of it could name. So neither side ever searches. */
#ifndef CCL_MATCH_H
#define CCL_MATCH_H

#include "engine.h"

enum { BY_SENDER, FROM_ANY, N_KEYS };

/* A message, or the offer of one, that came before its receive. */
struct Arrival {
    Node nodes[N_KEYS];
    Port *port;
    Header header;
    alignas(8) char payload[];
};

/* These two give what was waiting, now matched, or else NULL. */
Run *take_receive(Matcher *, int sender, uint64_t tag);
Arrival *take_arrival(Matcher *, Run *receive);

/* These two are false if out of memory. */
bool keep_receive(Matcher *, Run *receive);
bool keep_arrival(Matcher *, Arrival *);

void forget_receive(Matcher *, Run *receive);
void free_matcher(Matcher *);

#endif
