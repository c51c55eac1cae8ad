/* The builders of the collectives on the whole of x, which the algorithm may cut as it likes. */
#include "build.h"

static bool in_place(RunObject *self) {
    self->result = RESULT_X;
    self->written = &self->x;
    return check_writable(&self->x, "x");
}

static bool into_out(RunObject *self) {
    Shape shape = shape_of(self->x.array);
    int sharing = check_out(self, &shape) ? sharing_of(&self->x, &self->out, WHOLE_OUT) : -1;
    self->run.copies_source = sharing == SHUFFLED;
    return sharing >= 0;
}

static bool bind_whole(RunObject *self, Collective collective, size_t n_elems) {
    Cut cut = even_cut(n_elems, 1);
    self->run.buffers[REGION_SOURCE] = buffer_of(&self->x, cut);
    self->run.buffers[REGION_TARGET] = buffer_of(self->written, cut);
    return describe(self, shape_of(self->x.array), NULL, NULL) && bind_program(self, collective, 0);
}

static bool build_reduction(RunObject *self, const Arguments *arguments, Collective collective,
                            TermCount n_terms) {
    if (!needs_x(self) || !read_op(self, arguments, n_terms))
        return false;
    bool gets_result = collective != REDUCE || is_root(self);
    return (!gets_result || (self->out.array ? into_out(self) : in_place(self))) &&
           bind_whole(self, collective, size_of(self->x.array));
}

HOT_PATH bool build_all_reduce(RunObject *self, const Arguments *arguments) {
    return build_reduction(self, arguments, ALL_REDUCE, ALL_RANKS);
}

HOT_PATH bool build_reduce(RunObject *self, const Arguments *arguments) {
    return read_root(self, arguments) && build_reduction(self, arguments, REDUCE, ALL_RANKS);
}

bool build_scan(RunObject *self, const Arguments *arguments) {
    int is_exclusive = read_flag(arguments->flag);
    if (is_exclusive <= 0)
        return !is_exclusive && build_reduction(self, arguments, SCAN, RANKS_UP_TO_THIS);
    self->form = FORM_EXCLUSIVE;
    return build_reduction(self, arguments, EXCLUSIVE_SCAN, RANKS_BEFORE_THIS);
}

HOT_PATH bool build_broadcast(RunObject *self, const Arguments *arguments) {
    self->result = RESULT_X;
    return needs_x(self) && read_root(self, arguments) && (is_root(self) || in_place(self)) &&
           bind_whole(self, BROADCAST, nbytes_of(self->x.array));
}

bool build_barrier(RunObject *self, const Arguments *Py_UNUSED(arguments)) {
    return describe(self, (Shape){0}, NULL, NULL) && bind_program(self, BARRIER, 0);
}
