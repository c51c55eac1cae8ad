/* A worker holds an engine's role for one pass at a time, and never while it sleeps, so a caller
 * can always take over. While callers keep coming, it only looks in after each nap: that spares
 * them the cost of waking it. Once they stay away, it sleeps on the engine's links.
 *
 * The atomics here are sequentially consistent: a requester sets the urgency and reads whether the
 * worker sleeps, and a worker says that it sleeps and reads the urgencies. */
#include "progress.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "sleep.h"

typedef struct {
    int64_t now_ns;
    bool is_last_look;
    bool has_moved, is_worth_spinning, naps;
    PollSet links;
} Round;

static void wake(Worker *worker) {
    eventfd_write(worker->doorbell, 1);
}

static Worker *worker_for(Progress *progress, Engine *engine) {
    return &progress->workers[calls_python(engine) ? PYTHON_WORKER : NATIVE_WORKER];
}

void request_progress(Engine *engine, Urgency urgency) {
    Progress *progress = atomic_load(&engine->progress);
    if (!progress || !(is_busy(engine) || atomic_load(&engine->is_unwatched)) ||
        atomic_load(&engine->urgency) >= (int)urgency)
        return;
    atomic_store(&engine->urgency, urgency);
    Worker *worker = worker_for(progress, engine);
    int least = atomic_load(&worker->sleeps_until);
    if (least && (int)urgency >= least && atomic_exchange(&worker->sleeps_until, 0))
        wake(worker);
}

/* ---- Rounds ---- */

static bool is_left_to_callers(Engine *engine, int64_t now) {
    Urgency urgency = atomic_exchange(&engine->urgency, PROGRESS_UNWANTED);
    if (urgency)
        atomic_store(&engine->left_to_callers_until_ns,
                     urgency == PROGRESS_SOON ? now + NAP_NS : 0);
    return now < atomic_load(&engine->left_to_callers_until_ns);
}

static void visit(Progress *progress, Engine *engine, Round *round) {
    bool is_lazy = is_left_to_callers(engine, round->now_ns);
    round->naps |= is_lazy;
    /* A caller that is here asks for progress again when it leaves. */
    atomic_store(&engine->is_unwatched, serves(engine) && !is_lazy);
    if (!needs_driver(engine) || atomic_load(&engine->n_followers) ||
        !try_role(engine, BACKGROUND_DRIVES))
        return;
    atomic_store(&engine->is_unwatched, false);
    is_lazy &= !has_long_work(engine);
    bool arms = round->is_last_look && !is_lazy && !is_stopped(engine);
    uint64_t n_moves = engine->n_moves;
    if (arms)
        arm(&round->links, engine);
    advance(engine, round->is_last_look);
    if (engine->event.kind) {
        atomic_store(&engine->is_unwatched, serves(engine));
        if (!atomic_exchange(&progress->has_events, true))
            wake(&progress->workers[PYTHON_WORKER]);
    } else if (engine->n_moves != n_moves) {
        round->has_moved = true;
        round->is_worth_spinning |= !is_lazy && !engine->is_crowded && needs_driver(engine);
        if (arms)
            disarm(engine);
    } else if (arms && !is_stopped(engine)) {
        poll_engine(&round->links, engine);
    }
    release_role(engine);
}

static void make_round(Worker *worker, Round *round) {
    Progress *progress = worker->progress;
    pthread_mutex_lock(&progress->lock);
    for (Engine *engine = progress->engines; engine; engine = worker->next) {
        worker->next = engine->next_in_progress;
        if (worker_for(progress, engine) != worker)
            continue;
        worker->visited = engine;
        pthread_mutex_unlock(&progress->lock);
        visit(progress, engine, round);
        pthread_mutex_lock(&progress->lock);
        worker->visited = NULL;
    }
    pthread_mutex_unlock(&progress->lock);
}

/* Say that the worker sleeps, and then give the most urgent request that it has not seen. */
static Urgency begin_sleep(Worker *worker, Urgency least, bool *has_engines) {
    Progress *progress = worker->progress;
    int most = PROGRESS_UNWANTED;
    atomic_store(&worker->sleeps_until, least);
    pthread_mutex_lock(&progress->lock);
    *has_engines = progress->engines;
    for (Engine *engine = progress->engines; engine; engine = engine->next_in_progress)
        if (worker_for(progress, engine) == worker && atomic_load(&engine->urgency) > most)
            most = atomic_load(&engine->urgency);
    pthread_mutex_unlock(&progress->lock);
    return most;
}

static void rest(Worker *worker, Round *round, int64_t tick_ns) {
    Urgency least = round->naps ? PROGRESS_NOW : PROGRESS_SOON;
    bool has_engines;
    int64_t span_ns = -1;
    if (begin_sleep(worker, least, &has_engines) >= least)
        span_ns = 0;
    else if (round->naps)
        span_ns = NAP_NS;
    else if (has_engines && tick_ns != INT64_MAX)
        span_ns = tick_ns > round->now_ns ? tick_ns - round->now_ns : 0;
    poll_descriptor(&round->links, (struct pollfd){worker->doorbell, POLLIN, 0});
    sleep_on(&round->links, span_ns);
    atomic_store(&worker->sleeps_until, PROGRESS_UNWANTED);
    eventfd_t n_rings;
    eventfd_read(worker->doorbell, &n_rings);
}

bool work_until(Worker *worker, int64_t tick_ns) {
    Progress *progress = worker->progress;
    bool serves_events = worker == &progress->workers[PYTHON_WORKER];
    for (int64_t spin_until_ns = 0; !atomic_load(&progress->is_ending);) {
        Round round = {.now_ns = now_ns()};
        if (round.now_ns >= tick_ns || (serves_events && atomic_exchange(&progress->has_events, 0)))
            return true;
        round.is_last_look = round.now_ns >= spin_until_ns;
        make_round(worker, &round);
        if (round.has_moved) {
            give_up(&round.links);
            spin_until_ns = round.is_worth_spinning ? now_ns() + SPIN_NS : 0;
        } else if (round.is_last_look) {
            rest(worker, &round, tick_ns);
        } else {
            relax();
        }
    }
    return false;
}

/* ---- The list ---- */

void enlist(Progress *progress, Engine *engine) {
    pthread_mutex_lock(&progress->lock);
    engine->next_in_progress = progress->engines;
    progress->engines = engine;
    atomic_store(&engine->urgency, PROGRESS_UNWANTED);
    atomic_store(&engine->progress, progress);
    pthread_mutex_unlock(&progress->lock);
    if (!engine->next_in_progress) /* It has had no ticks to keep. */
        wake(&progress->workers[PYTHON_WORKER]);
}

void delist(Progress *progress, Engine *engine) {
    pthread_mutex_lock(&progress->lock);
    Engine **slot = &progress->engines;
    while (*slot != engine)
        slot = &(*slot)->next_in_progress;
    *slot = engine->next_in_progress;
    for (Worker *worker = progress->workers; worker < progress->workers + N_WORKERS; worker++)
        if (worker->next == engine)
            worker->next = engine->next_in_progress;
    atomic_store(&engine->progress, NULL);
    pthread_mutex_unlock(&progress->lock);
    wake(worker_for(progress, engine)); /* Its poll would keep the engine's sockets open. */
}

bool is_visited(Progress *progress, Engine *engine) {
    pthread_mutex_lock(&progress->lock);
    bool found = progress->workers[NATIVE_WORKER].visited == engine ||
                 progress->workers[PYTHON_WORKER].visited == engine;
    pthread_mutex_unlock(&progress->lock);
    return found;
}

/* ---- The threads ---- */

static void *work_natively(void *worker) {
    work_until(worker, INT64_MAX);
    return NULL;
}

/* An errno, or 0. Signals are left to the program's own threads. */
static int start_worker(Worker *worker, void *(*work)(void *), const char *name) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(&worker->thread, NULL, work, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(worker->thread, name);
    return error;
}

static void end_workers(Progress *progress, int n_started) {
    atomic_store(&progress->is_ending, true);
    for (Worker *worker = progress->workers; worker < progress->workers + n_started; worker++) {
        wake(worker);
        pthread_join(worker->thread, NULL);
    }
    forsake_progress(progress);
    free(progress);
}

Progress *start_progress(void *(*serve)(void *)) {
    Progress *progress = malloc(sizeof *progress);
    if (!progress)
        return NULL;
    *progress = (Progress){.lock = PTHREAD_MUTEX_INITIALIZER};
    int error = 0, n_started = 0;
    for (Worker *worker = progress->workers; worker < progress->workers + N_WORKERS; worker++) {
        worker->progress = progress;
        if ((worker->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
            error = errno;
    }
    if (!error &&
        !(error = start_worker(&progress->workers[NATIVE_WORKER], work_natively, "ccl-progress")))
        n_started++;
    if (!error && !(error = start_worker(&progress->workers[PYTHON_WORKER], serve, "ccl-events")))
        return progress;
    end_workers(progress, n_started);
    errno = error;
    return NULL;
}

void end_progress(Progress *progress) {
    end_workers(progress, N_WORKERS);
}

void forsake_progress(Progress *progress) {
    for (Worker *worker = progress->workers; worker < progress->workers + N_WORKERS; worker++)
        close(worker->doorbell);
}
