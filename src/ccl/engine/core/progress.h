/* Drives the runs that nobody waits for, on all the engines of a process.
 *
 * There are two workers. The native one never takes the GIL. The other drives the engines that
 * call Python, and now and then returns to its maker, to serve events and ticks for all. */
#ifndef CCL_PROGRESS_H
#define CCL_PROGRESS_H

#include "engine.h"

typedef enum {
    PROGRESS_UNWANTED,
    PROGRESS_SOON, /* A caller has just been here, and will probably be back. */
    PROGRESS_NOW,
} Urgency;

typedef struct Progress Progress;

typedef struct {
    Progress *progress;
    pthread_t thread;
    int doorbell;
    atomic_int sleeps_until; /* The least urgency that must wake it; UNWANTED while it is awake. */
    Engine *visited, *next;  /* Under the lock. */
} Worker;

enum { NATIVE_WORKER, PYTHON_WORKER, N_WORKERS };

struct Progress {
    pthread_mutex_t lock;
    Engine *engines; /* A change needs the GIL and the lock; a look needs either. */
    Worker workers[N_WORKERS];
    atomic_bool has_events, is_ending;
};

/* NULL and an errno if the system refuses. `serve` gets its Worker. */
Progress *start_progress(void *(*serve)(void *));
void end_progress(Progress *);
void forsake_progress(Progress *); /* In a forked child, which has neither thread. */

void enlist(Progress *, Engine *);
void delist(Progress *, Engine *);
bool is_visited(Progress *, Engine *); /* A worker may still be at an engine that was delisted. */

/* After leaving an engine. It does nothing unless that is listed, and has work left. */
void request_progress(Engine *, Urgency);

/* Until there are events or that time has come, while engines are listed. False at the end. */
bool work_until(Worker *, int64_t tick_ns);

#endif
