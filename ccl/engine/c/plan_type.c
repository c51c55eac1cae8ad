/* Plan and Trial: reads what Python has decided into the arrays that the driver walks. */
#include "binding.h"

static void plan_dealloc(Plan *self) {
    for (size_t i = 0; i < self->n_steps; i++)
        PyMem_Free(self->steps[i].sources);
    PyMem_Free(self->steps);
    PyMem_Free(self->layouts[REGION_SOURCE].axes);
    PyMem_Free(self->layouts[REGION_TARGET].axes);
    Py_XDECREF(self->trials[0]);
    Py_XDECREF(self->trials[1]);
    Py_XDECREF(self->rounds);
    Py_XDECREF(self->call);
    Py_XDECREF(self->engine);
    Py_TYPE(self)->tp_free(self);
}

static void *allocate(size_t count, size_t each_bytes) {
    void *memory = PyMem_Calloc(count, each_bytes);
    return memory ? memory : PyErr_NoMemory();
}

static bool read_layout(PyObject *description, Layout *layout) {
    PyObject *axes;
    if (description == Py_None)
        return true;
    if (!PyArg_Parse(description, "(nnO!)", &layout->stretch_bytes, &layout->swap_bytes,
                     &PyTuple_Type, &axes) ||
        !(layout->axes = allocate(PyTuple_GET_SIZE(axes), sizeof(Axis))))
        return false;
    for (Axis *axis = layout->axes; layout->n_axes < PyTuple_GET_SIZE(axes); axis++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(axes, layout->n_axes++), "(nn)", &axis->length,
                         &axis->stride_bytes))
            return false;
    return true;
}

static bool read_place(Plan *plan, PyObject *description, Place *place) {
    int region, lane;
    Py_ssize_t where;
    if (!PyArg_Parse(description, "(ini)", &region, &where, &lane))
        return false;
    place->region = region;
    if (region == REGION_LINK)
        return (place->port = find_port(plan->engine, where, lane));
    place->offset_bytes = where;
    return true;
}

static bool read_step(Plan *plan, PyObject *description, Step *step) {
    PyObject *target, *sources, *loop;
    const char *scalar;
    Py_ssize_t scalar_bytes;
    int kind, to_whole_host;
    if (!PyArg_ParseTuple(description, "innOO!Oz#np", &kind, &step->n_elems, &step->itemsize,
                          &target, &PyTuple_Type, &sources, &loop, &scalar, &scalar_bytes,
                          &step->source_itemsize, &to_whole_host) ||
        !read_place(plan, target, &step->target) ||
        !(step->sources = allocate(PyTuple_GET_SIZE(sources), sizeof(Place))))
        return false;
    step->kind = kind;
    step->to_whole_host = to_whole_host;
    for (Place *place = step->sources; step->n_sources < (size_t)PyTuple_GET_SIZE(sources); place++)
        if (!read_place(plan, PyTuple_GET_ITEM(sources, step->n_sources++), place))
            return false;
    if ((step->has_scalar = scalar))
        memcpy(step->scalar, scalar, min_size(scalar_bytes, MAX_SCALAR_BYTES));
    if (loop == Py_None)
        return true;
    const Loop *found = PyCapsule_GetPointer(loop, LOOP_CAPSULE);
    if (found)
        step->loop = *found;
    return found;
}

static bool read_rounds(Plan *plan, PyObject *rounds) {
    size_t n_steps = 0;
    plan->rounds = Py_NewRef(rounds);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rounds); i++) {
        if (PyTuple_Size(PyTuple_GET_ITEM(rounds, i)) < 0)
            return false;
        n_steps += PyTuple_GET_SIZE(PyTuple_GET_ITEM(rounds, i));
    }
    if (!(plan->steps = allocate(n_steps, sizeof(Step))))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rounds); i++) {
        PyObject *round = PyTuple_GET_ITEM(rounds, i);
        for (Py_ssize_t j = 0; j < PyTuple_GET_SIZE(round); j++) {
            Step *step = &plan->steps[plan->n_steps++];
            if (!read_step(plan, PyTuple_GET_ITEM(round, j), step))
                return false;
            step->ends_round = j + 1 == PyTuple_GET_SIZE(round);
            plan->writes_target |= step->target.region == REGION_TARGET;
            if (step->n_elems > plan->longest_elems)
                plan->longest_elems = step->n_elems;
        }
    }
    return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"engine",        "kind",          "call",       "hash",
                            "nbytes",        "layouts",       "trials",     "peer",
                            "rounds",        "n_early_sends", "tile_elems", "itemsize",
                            "scratch_bytes", "is_straight",   NULL};
    Plan *self = (Plan *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    PyObject *engine, *call, *layouts[2] = {Py_None, Py_None}, *rounds = NULL;
    PyObject *trials[2] = {NULL, NULL};
    int kind, is_straight = false;
    self->tile_elems = 1;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!iOK|$(nn)(OO)(O!O!)iO!nnnnp", names, &EngineType, &engine, &kind,
            &call, &self->hash, &self->nbytes[REGION_SOURCE], &self->nbytes[REGION_TARGET],
            &layouts[0], &layouts[1], &TrialType, &trials[0], &TrialType, &trials[1], &self->peer,
            &PyTuple_Type, &rounds, &self->n_early_sends, &self->tile_elems, &self->itemsize,
            &self->scratch_bytes, &is_straight))
        goto failed;
    self->engine = (Engine *)Py_NewRef(engine);
    self->call = Py_NewRef(call);
    self->kind = kind;
    self->is_straight = is_straight;
    self->writes_target = kind == PLAN_RECEIVE;
    self->trials[0] = Py_XNewRef(trials[0]);
    self->trials[1] = Py_XNewRef(trials[1]);
    if (!read_layout(layouts[0], &self->layouts[REGION_SOURCE]) ||
        !read_layout(layouts[1], &self->layouts[REGION_TARGET]) ||
        (rounds && !read_rounds(self, rounds)) ||
        (kind == PLAN_SEND && !(self->port = find_port(self->engine, self->peer, MESSAGE_LANE))))
        goto failed;
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

PyTypeObject PlanType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
    .tp_members = (PyMemberDef[]){{"call", T_OBJECT, offsetof(Plan, call), READONLY, NULL}, {0}},
};

static PyObject *trial_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *methods;
    int tiles_per_sample;
    double margin;
    if (!PyArg_ParseTuple(args, "O!id", &PyTuple_Type, &methods, &tiles_per_sample, &margin))
        return NULL;
    TrialObject *self = (TrialObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Trial *trial = &self->trial;
    trial->tiles_per_sample = tiles_per_sample;
    trial->margin = margin;
    trial->n_methods = min_size(PyTuple_GET_SIZE(methods), MAX_METHODS);
    for (unsigned i = 0; self && i < trial->n_methods; i++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(methods, i), "i", &trial->methods[i]))
            Py_CLEAR(self);
    return (PyObject *)self;
}

PyTypeObject TrialType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine.Trial",
    .tp_basicsize = sizeof(TrialObject),
    .tp_new = trial_new,
};
