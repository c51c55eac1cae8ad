/* Dtype, Kernel, Program, Autotuner and Choice: each trusts what Python has decided. */
#include "binding.h"

#define VALUE_TYPE(Name, prefix)                                                                   \
    PyTypeObject Name##Type = {                                                                    \
        .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "ccl.engine._engine." #Name,           \
        .tp_basicsize = sizeof(Name##Object),                                                      \
        .tp_new = prefix##_new,                                                                    \
        .tp_dealloc = (destructor)prefix##_dealloc,                                                \
    }

static PyObject *kept_if(bool is_whole, void *self) {
    if (!is_whole)
        Py_CLEAR(self);
    return self;
}

/* For PyArg_Parse: unlike "O", this gives a new reference. */
static int hold(PyObject *object, PyObject **place) {
    *place = Py_NewRef(object);
    return true;
}

/* ---- Dtype ---- */

static PyObject *dtype_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    DtypeObject *self = (DtypeObject *)type->tp_alloc(type, 0);
    return kept_if(self &&
                       PyArg_ParseTuple(args, "O&nKO&", PyArray_DescrConverter, &self->native,
                                        &self->swap_bytes, &self->digest, hold, &self->description),
                   self);
}

static void dtype_dealloc(DtypeObject *self) {
    Py_XDECREF(self->native);
    Py_XDECREF(self->description);
    for (int i = 0; i < N_TERM_COUNTS; i++)
        forget_answers(&self->kernels[i]);
    Py_TYPE(self)->tp_free(self);
}

VALUE_TYPE(Dtype, dtype);

/* ---- Kernel ---- */

static int read_loop(PyObject *capsule, Loop *loop) {
    const Loop *found = capsule == Py_None ? loop : PyCapsule_GetPointer(capsule, LOOP_CAPSULE);
    if (found)
        *loop = *found;
    return found != NULL;
}

static int read_scalar(PyObject *bytes, char *scalar) {
    const char *value = PyBytes_AsString(bytes);
    if (value)
        memcpy(scalar, value, min_size(PyBytes_GET_SIZE(bytes), MAX_SCALAR_BYTES));
    return value != NULL;
}

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"name",  "digest",  "itemsize", "wire_itemsize", "needs",
                            "loops", "divisor", "identity", "may_raise",     NULL};
    KernelObject *self = (KernelObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Kernel *kernel = &self->kernel;
    int may_raise = false;
    bool is_read =
        PyArg_ParseTupleAndKeywords(args, keywords, "O&KnnIO&O&O&p", names, hold, &self->name,
                                    &self->digest, &kernel->itemsize, &kernel->wire_itemsize,
                                    &kernel->needs, hold, &self->loops, read_scalar,
                                    kernel->divisor, read_scalar, kernel->identity, &may_raise) &&
        PyArg_Parse(self->loops, "(O&O&O&O&O&)", read_loop, &kernel->combine, read_loop,
                    &kernel->widen, read_loop, &kernel->narrow, read_loop, &kernel->multiply,
                    read_loop, &kernel->divide);
    kernel->has_raised = may_raise ? take_loop_error : NULL;
    return kept_if(is_read, self);
}

static void kernel_dealloc(KernelObject *self) {
    Py_XDECREF(self->name);
    Py_XDECREF(self->loops);
    Py_TYPE(self)->tp_free(self);
}

VALUE_TYPE(Kernel, kernel);

/* ---- Program ---- */

static int read_place(PyObject *description, Place *place) {
    return PyArg_Parse(description, "(II)", &place->region, &place->index);
}

static bool read_step(PyObject *description, Step *step) {
    PyObject *sources;
    int to_whole_host, ends_round, is_read_again;
    if (!PyArg_ParseTuple(description, "IO&IO&O!ppp", &step->kind, read_place, &step->extent,
                          &step->channel, read_place, &step->target, &PyTuple_Type, &sources,
                          &to_whole_host, &ends_round, &is_read_again) ||
        !(step->sources = allocate_zeros(PyTuple_GET_SIZE(sources), sizeof(Place))))
        return false;
    step->to_whole_host = to_whole_host;
    step->ends_round = ends_round;
    step->is_read_again = is_read_again;
    for (; step->n_sources < (size_t)PyTuple_GET_SIZE(sources); step->n_sources++)
        if (!read_place(PyTuple_GET_ITEM(sources, step->n_sources),
                        step->sources + step->n_sources))
            return false;
    return true;
}

static bool read_steps(Program *program, PyObject *steps) {
    if (!(program->steps = allocate_zeros(PyTuple_GET_SIZE(steps), sizeof(Step))))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); i++) {
        Step *step = &program->steps[program->n_steps++];
        if (!read_step(PyTuple_GET_ITEM(steps, i), step))
            return false;
        if (step->n_sources > program->most_sources)
            program->most_sources = step->n_sources;
    }
    return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"steps",   "links", "n_leading_sends", "n_chunks", "n_channels",
                            "n_slots", NULL};
    ProgramObject *self = (ProgramObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Program *program = &self->program;
    PyObject *steps, *links;
    return kept_if(PyArg_ParseTupleAndKeywords(args, keywords, "O!O!nnnn", names, &PyTuple_Type,
                                               &steps, &PyTuple_Type, &links,
                                               &program->n_leading_sends, &program->n_chunks,
                                               &program->n_channels, &program->n_slots) &&
                       hold(links, &self->links) && read_steps(program, steps),
                   self);
}

static void program_dealloc(ProgramObject *self) {
    for (size_t i = 0; i < self->program.n_steps; i++)
        PyMem_Free(self->program.steps[i].sources);
    PyMem_Free(self->program.steps);
    Py_XDECREF(self->links);
    Py_TYPE(self)->tp_free(self);
}

VALUE_TYPE(Program, program);

/* ---- Autotuner ---- */

static PyObject *autotuner_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    AutotunerObject *self = (AutotunerObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Autotuner *autotuner = &self->autotuner;
    PyObject *methods, *margins, *margin;
    bool is_whole = PyArg_ParseTuple(args, "O!IO!|i", &PyTuple_Type, &methods, &autotuner->n_turns,
                                     &PyTuple_Type, &margins, &autotuner->option);
    autotuner->n_methods = is_whole ? PyTuple_GET_SIZE(methods) : 0;
    if (autotuner->n_methods > MAX_METHODS)
        is_whole = PyErr_Format(PyExc_ValueError, "an autotuner tries at most %d", MAX_METHODS);
    for (unsigned i = 0; is_whole && i < autotuner->n_methods; i++)
        is_whole = PyArg_Parse(PyTuple_GET_ITEM(methods, i), "i", &autotuner->methods[i]) &&
                   (margin = PyTuple_GetItem(margins, i)) &&
                   PyArg_Parse(margin, "d", &autotuner->margins[i]);
    return kept_if(is_whole, self);
}

static void autotuner_dealloc(AutotunerObject *self) {
    Py_TYPE(self)->tp_free(self);
}

VALUE_TYPE(Autotuner, autotuner);

/* ---- Choice ---- */

static PyObject *choice_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"min_bytes",  "max_bytes", "autotuners", "program",
                            "tile_bytes", "method",    "digest",     NULL};
    ChoiceObject *self = (ChoiceObject *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    Choice *choice = &self->choice;
    ProgramObject *program = NULL;
    AutotunerObject *autotuners[2] = {NULL};
    bool is_whole = PyArg_ParseTupleAndKeywords(
                        args, keywords, "KKO&|O!nO&K", names, &self->min_bytes, &self->max_bytes,
                        hold, &self->autotuners, &ProgramType, &program, &choice->tile_bytes, hold,
                        &self->method, &choice->digest) &&
                    (self->autotuners == Py_None ||
                     PyArg_ParseTuple(self->autotuners, "O!O!", &AutotunerType, &autotuners[0],
                                      &AutotunerType, &autotuners[1]));
    self->program = Py_XNewRef((PyObject *)program);
    choice->program = program ? &program->program : NULL;
    for (int i = 0; i < 2; i++)
        choice->autotuners[i] = autotuners[i] ? &autotuners[i]->autotuner : NULL;
    return kept_if(is_whole, self);
}

static void choice_dealloc(ChoiceObject *self) {
    PyMem_Free(self->choice.ports);
    Py_XDECREF(self->method);
    Py_XDECREF(self->program);
    Py_XDECREF(self->autotuners);
    Py_TYPE(self)->tp_free(self);
}

VALUE_TYPE(Choice, choice);
