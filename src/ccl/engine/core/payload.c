/* Turns the records that a first phase brought into the lengths of the second. */
#include "engine.h"

static const size_t MAX_PAYLOAD_BYTES = (size_t)1 << 62;

/* Cut both buffers by the records. False if no memory could hold what they claim. */
static bool cut_by_records(Payload *payload) {
    size_t total_bytes = 0;
    for (size_t i = 0; i < payload->n_records; i++) {
        size_t nbytes;
        if (__builtin_mul_overflow(*count_in(payload, i), payload->row_bytes, &nbytes) ||
            nbytes > MAX_PAYLOAD_BYTES || (total_bytes += nbytes) > MAX_PAYLOAD_BYTES)
            return false;
        payload->starts[i] = nbytes > inline_bytes(payload) ? nbytes : 0;
    }
    Cut own = even_cut(payload->starts[payload->own_record], 1);
    Cut all = ragged_cut(payload->starts, payload->n_records);
    bool scatters = payload->key.collective == SCATTER;
    payload->buffers[REGION_TARGET].cut = scatters ? own : all;
    if (payload->key.collective != ALL_TO_ALL)
        payload->buffers[REGION_SOURCE].cut = scatters ? all : own;
    return true;
}

static bool fits_target(const Payload *payload, size_t nbytes) {
    if (payload->destination == INTO_WHOLE_TARGET)
        return nbytes == payload->room_bytes;
    return payload->destination != INTO_START_OF_TARGET ||
           (nbytes <= payload->room_bytes && (!nbytes || nbytes % payload->target_row_bytes == 0));
}

static PayloadStatus stall(Engine *engine, EventKind kind, Run *run, uint64_t detail) {
    raise_event(engine, kind, NULL, run, detail);
    return PAYLOAD_STALLED;
}

/* After an event, this is simply called again. */
OFF_PATH PayloadStatus bind_payload(Engine *engine, Run *run) {
    Payload *payload = run->payload;
    Buffer *target = &payload->buffers[REGION_TARGET];
    if (payload->destination == INTO_NEW_ARRAY)
        return stall(engine, EVENT_NEEDS_RESULT, run, 0);
    if (!cut_by_records(payload))
        return stall(engine, EVENT_NO_MEMORY, run, MAX_PAYLOAD_BYTES);
    bool all_see_all_records = payload->key.collective != ALL_TO_ALL;
    if (inline_bytes(payload) && all_see_all_records && !payload->starts[payload->n_records])
        return PAYLOAD_ARRIVED;
    if (!fits_target(payload, target->cut.n_elems))
        return stall(engine, EVENT_MISFIT, run, target->cut.n_elems);
    if (payload->destination == INTO_NEW_BYTES && !target->data &&
        !(target->data = run->owned[REGION_TARGET] = allocate_bytes(target->cut.n_elems)))
        return stall(engine, EVENT_NO_MEMORY, run, target->cut.n_elems);

    run->buffers[REGION_SOURCE] = payload->buffers[REGION_SOURCE];
    run->buffers[REGION_TARGET] = *target;
    run->copies_source = payload->copies_source;
    payload->key = key_with_layouts(payload->key, run->buffers, run->copies_source);
    pthread_mutex_lock(&engine->choices.lock);
    const Choice *choice = find_choice(&engine->choices, payload->key, wire_bytes(run));
    pthread_mutex_unlock(&engine->choices.lock);
    if (!choice)
        return stall(engine, EVENT_NEEDS_CHOICE, run, wire_bytes(run));
    bind_choice(run, choice);
    run->signature = mix(run->signature, choice->digest);
    payload->has_begun = true;
    return PAYLOAD_BOUND;
}
