/* The builders of sends and receives. With ccl.NOBODY, a run stays void and is never submitted. */
#include "build.h"

/* A raw call takes the engine's own numbers for what is no rank or tag. They are below 0. */
static int64_t own_number(const RunObject *self, PyObject *object) {
    int overflow = 0;
    int64_t value = is_raw(self) && PyLong_CheckExact(object)
                        ? PyLong_AsLongLongAndOverflow(object, &overflow)
                        : 0;
    return overflow ? 0 : value;
}

bool address_message(RunObject *self, RunKind kind, PyObject *peer, const char *what) {
    EngineObject *owner = engine_of(self);
    Run *run = &self->run;
    int64_t number = own_number(self, peer);
    if (number == NO_PEER || (number == ANY_PEER && kind == RUN_RECEIVE))
        self->peer = number;
    else if (!read_peer(peer, what, owner->size, &self->peer))
        return false;
    atomic_init(&run->sender, self->peer);
    run->found_tag = ANY_TAG;
    if (self->peer == NO_PEER) {
        atomic_init(&run->state, RUN_DONE);
        return true;
    }
    run->kind = kind;
    if (self->peer == ANY_PEER)
        return true;
    PortObject *port = find_port(owner, self->peer, P2P_CHANNEL);
    run->port = port ? &port->port : NULL;
    return port;
}

static bool read_tag(RunObject *self, PyObject *tag) {
    Run *run = &self->run;
    run->tag = tag == any_peer ? ANY_TAG : (uint64_t)own_number(self, tag);
    bool is_special =
        run->tag == ANY_TAG || (run->tag > INT64_MAX && run->tag <= FIRST_RESERVED_TAG);
    return (is_special && run->kind == RUN_RECEIVE) ||
           read_int(tag, "tag", INT64_MAX, (int64_t *)&run->tag);
}

/* With no operand, for a pickle or for what has yet to be seen. */
static bool bind_message(RunObject *self, PyObject *tag, const Operand *operand, size_t nbytes) {
    Run *run = &self->run;
    ChoiceKey key = {{.collective = SEND_OR_RECEIVE}};
    if (!read_tag(self, tag) || !(self->choice = choice_of(engine_of(self), key, nbytes)))
        return false;
    run->nbytes = nbytes;
    run->signature = operand ? self->dtype->digest : PICKLE_SIGNATURE;
    self->hash = mix(run->signature, nbytes);
    if (operand) {
        Buffer *buffer = &run->buffers[run->kind == RUN_SEND ? REGION_SOURCE : REGION_TARGET];
        *buffer = buffer_of(operand, (Cut){0});
        if (self->choice->choice.autotuners[0])
            find_segment(buffer, operand);
        self->numbers[self->n_axes++] = size_of(operand->array);
    }
    run->autotuner = autotuner_for(run, &self->choice->choice);
    return true;
}

/* ---- Sends ---- */

/* envelopes.py has the format. That of one axis is the dtype's own, since the length follows. */
static bool describe_x(RunObject *self) {
    Run *run = &self->run;
    PyObject *bytes = self->dtype->description;
    int n_axes = PyArray_NDIM(self->x.array);
    run->description_key = self->dtype->digest;
    if (n_axes != 1) {
        size_t shape_bytes = n_axes * sizeof(npy_intp);
        if (!(self->extra = PyBytes_FromStringAndSize(NULL, PyBytes_GET_SIZE(bytes) + shape_bytes)))
            return false;
        char *end = mempcpy(PyBytes_AS_STRING(self->extra), PyBytes_AS_STRING(bytes),
                            PyBytes_GET_SIZE(bytes));
        bytes = self->extra;
        *PyBytes_AS_STRING(bytes) = n_axes;
        run->description_key = mix(run->description_key, n_axes);
        for (int axis = 0; axis < n_axes; axis++) {
            end = mempcpy(end, &PyArray_DIMS(self->x.array)[axis], sizeof(npy_intp));
            run->description_key = mix(run->description_key, PyArray_DIM(self->x.array, axis));
        }
    }
    run->description = PyBytes_AS_STRING(bytes);
    run->description_bytes = PyBytes_GET_SIZE(bytes);
    return true;
}

static bool send_x(RunObject *self, const Arguments *arguments) {
    return address_message(self, RUN_SEND, arguments->peer, "dst") &&
           (is_void(self) ||
            (needs_x(self) &&
             bind_message(self, arguments->tag, &self->x, nbytes_of(self->x.array)) &&
             (is_raw(self) || describe_x(self))));
}

HOT_PATH bool build_send(RunObject *self, const Arguments *arguments) {
    int is_synchronous = read_flag(arguments->flag);
    self->run.is_synchronous = is_synchronous;
    self->form = is_synchronous ? FORM_SYNCHRONOUS : FORM_PLAIN;
    return is_synchronous >= 0 && send_x(self, arguments);
}

bool build_send_object(RunObject *self, const Arguments *arguments) {
    return address_message(self, RUN_SEND, arguments->peer, "dst") &&
           (is_void(self) || ((self->extra = dumps(arguments->x)) &&
                              send_extra(self, &self->run.buffers[REGION_SOURCE]) &&
                              bind_message(self, arguments->tag, NULL, bytes_in(self->extra))));
}

/* ---- Receives ---- */

static PyObject *tag_to_receive(const Arguments *arguments) {
    return arguments->recv_tag == Py_None ? arguments->tag : arguments->recv_tag;
}

static bool receive_into(RunObject *self, const Arguments *arguments, Operand *target,
                         const char *what) {
    int is_partial = read_flag(arguments->flag),
        wants_envelope = is_partial < 0 ? -1 : read_flag(arguments->option);
    if (wants_envelope < 0 || !address_message(self, RUN_RECEIVE, arguments->src, "src"))
        return false;
    self->result = wants_envelope ? RESULT_ENVELOPE : RESULT_SENDER;
    self->form = is_partial ? FORM_PARTIAL : FORM_PLAIN;
    self->run.fit = is_raw(self) ? FIT_PARTLY_OR_ASIDE : is_partial ? FIT_PARTLY : FIT_EXACTLY;
    self->run.wants_description = wants_envelope;
    if (is_void(self))
        return true;
    if (!target->array)
        return REFUSE("no_target", "s", what);
    if (target->kind == KIND_NUMBER)
        return REFUSE("number_as_target", "O", target->original);
    self->written = target;
    return check_writable(target, what) &&
           bind_message(self, tag_to_receive(arguments), target, nbytes_of(target->array));
}

HOT_PATH bool build_recv(RunObject *self, const Arguments *arguments) {
    return receive_into(self, arguments, &self->x, "x");
}

static bool receive_new(RunObject *self, const Arguments *arguments, ResultKind result) {
    int wants_sender = read_flag(arguments->flag),
        wants_envelope = wants_sender < 0 ? -1 : read_flag(arguments->option);
    if (wants_envelope < 0 || (wants_sender && wants_envelope && !REFUSE("two_details", "")) ||
        !address_message(self, RUN_RECEIVE, arguments->src, "src"))
        return false;
    self->detail = wants_envelope ? RESULT_ENVELOPE : wants_sender ? RESULT_SENDER : RESULT_NONE;
    self->result = is_void(self) ? RESULT_NONE : result;
    self->run.fit = FIT_ANY_LENGTH;
    self->run.takes_any_dtype = self->run.wants_description = result == RESULT_NEW_ARRAY;
    return is_void(self) || bind_message(self, tag_to_receive(arguments), NULL, 0);
}

bool build_recv_object(RunObject *self, const Arguments *arguments) {
    return receive_new(self, arguments, RESULT_OBJECT);
}

bool build_recv_array(RunObject *self, const Arguments *arguments) {
    return receive_new(self, arguments, RESULT_NEW_ARRAY);
}

bool build_probe(RunObject *self, const Arguments *arguments) {
    int is_poll = read_flag(arguments->flag),
        reserves = is_poll < 0 ? -1 : read_flag(arguments->option);
    if (reserves < 0 || !address_message(self, RUN_RECEIVE, arguments->src, "src"))
        return false;
    self->result = RESULT_ENVELOPE;
    self->detail = reserves ? RESULT_RESERVED_TAG : RESULT_NONE;
    self->run.fit = reserves ? FIT_RESERVING : FIT_LOOKING;
    self->run.is_poll = is_poll;
    self->run.wants_description = true;
    return is_void(self) || bind_message(self, arguments->tag, NULL, 0);
}

/* ---- Both at once: the run is the receive, and its partner is the send ---- */

bool build_sendrecv(RunObject *self, const Arguments *arguments) {
    RunObject *send = add_partner(self);
    if (!send)
        return false;
    send->x = self->x;
    send->dtype = self->dtype;
    self->x = (Operand){0};
    self->dtype = NULL;
    if ((self->out.array &&
         !(self->dtype = dtype_of(engine_of(self), PyArray_DESCR(self->out.array), "out"))) ||
        !receive_into(self, arguments, &self->out, "out") || !send_x(send, arguments))
        return false;
    int sharing =
        is_void(self) || is_void(send) ? APART : sharing_of(&send->x, &self->out, WHOLE_OUT);
    send->run.copies_source = sharing != APART;
    return sharing >= 0;
}

bool build_sendrecv_object(RunObject *self, const Arguments *arguments) {
    RunObject *send = add_partner(self);
    return send && build_recv_object(self, arguments) && build_send_object(send, arguments);
}
