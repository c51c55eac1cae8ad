/* The builders of sends and receives. With ccl.NOBODY, a run stays void and is never submitted. */
#include "build.h"

static const uint64_t PICKLE_SIGNATURE = 1;

static bool address(RunObject *self, RunKind kind, PyObject *peer) {
    EngineObject *owner = engine_of(self);
    Run *run = &self->run;
    if (!read_peer(peer, kind == RUN_SEND ? "dst" : "src", owner->size, &self->peer))
        return false;
    atomic_init(&run->sender, self->peer);
    if (self->peer == NO_PEER) {
        atomic_init(&run->state, RUN_DONE);
        return true;
    }
    run->kind = kind;
    if (self->peer == ANY_PEER)
        return true;
    PortObject *port = find_port(owner, self->peer, MESSAGE_LANE);
    run->port = port ? &port->port : NULL;
    return port;
}

static bool is_void(const RunObject *self) {
    return self->run.kind == RUN_VOID;
}

/* With no operand, for a pickle. */
static bool bind_message(RunObject *self, PyObject *tag, const Operand *operand, size_t nbytes) {
    Run *run = &self->run;
    ChoiceKey key = {{.collective = SEND_OR_RECEIVE}};
    if (!read_int(tag, "tag", INT64_MAX, (int64_t *)&run->tag) ||
        !(self->choice = choice_of(engine_of(self), key, nbytes)))
        return false;
    run->nbytes = nbytes;
    run->signature = operand ? self->dtype->digest : PICKLE_SIGNATURE;
    self->hash = mix(run->signature, nbytes);
    if (operand) {
        Buffer *buffer = &run->buffers[run->kind == RUN_SEND ? REGION_SOURCE : REGION_TARGET];
        *buffer = buffer_of(operand, (Cut){0});
        if (self->choice->choice.trials[0])
            find_segment(buffer, operand);
        self->numbers[self->n_axes++] = size_of(operand->array);
    }
    run->trial = trial_for(run, &self->choice->choice);
    return true;
}

static bool send_x(RunObject *self, PyObject *tag) {
    return needs_x(self) && bind_message(self, tag, &self->x, nbytes_of(self->x.array));
}

static bool receive_into(RunObject *self, const Arguments *arguments, Operand *target,
                         const char *what) {
    self->result = RESULT_SENDER;
    if (!address(self, RUN_RECEIVE, arguments->src))
        return false;
    if (is_void(self))
        return true;
    if (!target->array)
        return REFUSE("no_target", "s", what);
    if (target->kind == KIND_NUMBER)
        return REFUSE("number_as_target", "O", target->original);
    self->written = target;
    return check_writable(target, what) &&
           bind_message(self, arguments->tag, target, nbytes_of(target->array));
}

HOT_PATH bool build_send(RunObject *self, const Arguments *arguments) {
    return address(self, RUN_SEND, arguments->peer) &&
           (is_void(self) || send_x(self, arguments->tag));
}

HOT_PATH bool build_recv(RunObject *self, const Arguments *arguments) {
    int is_partial = read_flag(arguments->flag);
    if (is_partial < 0 || !receive_into(self, arguments, &self->x, "x"))
        return false;
    self->run.fit = is_partial ? FIT_PARTLY : FIT_EXACTLY;
    self->form = is_partial ? FORM_PARTIAL : FORM_PLAIN;
    return true;
}

/* The run is the receive, and its partner is the send. */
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
        !receive_into(self, arguments, &self->out, "out") || !build_send(send, arguments))
        return false;
    int sharing =
        is_void(self) || is_void(send) ? APART : sharing_of(&send->x, &self->out, WHOLE_OUT);
    send->run.copies_source = sharing != APART;
    return sharing >= 0;
}

bool build_send_object(RunObject *self, const Arguments *arguments) {
    if (!address(self, RUN_SEND, arguments->peer))
        return false;
    if (is_void(self))
        return true;
    if (!(self->extra = dumps(arguments->x)))
        return false;
    self->run.buffers[REGION_SOURCE].data = PyBytes_AS_STRING(self->extra);
    return bind_message(self, arguments->tag, NULL, PyBytes_GET_SIZE(self->extra));
}

bool build_recv_object(RunObject *self, const Arguments *arguments) {
    int returns_src = read_flag(arguments->flag);
    if (returns_src < 0 || !address(self, RUN_RECEIVE, arguments->src))
        return false;
    self->adds_detail = returns_src;
    self->result = is_void(self) ? RESULT_NONE : RESULT_OBJECT;
    self->run.fit = FIT_ANY_LENGTH;
    return is_void(self) || bind_message(self, arguments->tag, NULL, 0);
}
