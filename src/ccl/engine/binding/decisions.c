/* What a call needs from Python: its dtype's digest, its kernel and its choice. Python is asked
 * once, and its answer holds for every length, or for a range of them. */
#include "binding.h"

/* Past these, the answers are forgotten. Only sizes under a tuner, or odd dtypes, get that far. */
enum { MOST_KEYS = 4096, MOST_CHOICES = 16384 };

void forget_answers(Answers *answers) {
    Answers old = *answers;
    *answers = (Answers){0};
    Py_XDECREF(old.by_key);
    Py_XDECREF(old.latest_key);
    Py_XDECREF(old.latest);
}

/* What cannot be a key is for Python to refuse. */
OFF_PATH static PyObject *look_up_by_hash(Answers *answers, PyObject *key) {
    PyObject *answer = answers->by_key ? PyDict_GetItemWithError(answers->by_key, key) : NULL;
    if (!answer) {
        PyErr_Clear();
        return NULL;
    }
    Answers old = *answers;
    Py_INCREF(answer);
    answers->latest_key = Py_NewRef(key);
    answers->latest = Py_NewRef(answer);
    Py_XDECREF(old.latest_key);
    Py_XDECREF(old.latest);
    return answer;
}

/* A new reference, or NULL with no exception. */
static void *look_up(Answers *answers, PyObject *key) {
    return key == answers->latest_key ? Py_NewRef(answers->latest) : look_up_by_hash(answers, key);
}

RARELY static void *keep(Answers *answers, PyObject *key, PyObject *answer, PyTypeObject *type) {
    PyObject **by_key = &answers->by_key;
    if (answer && !Py_IS_TYPE(answer, type))
        Py_SETREF(answer, PyErr_Format(PyExc_TypeError, "expected a %s", type->tp_name));
    if (answer && (!*by_key || PyDict_GET_SIZE(*by_key) >= MOST_KEYS))
        Py_XSETREF(*by_key, PyDict_New());
    if (answer && (!*by_key || PyDict_SetItem(*by_key, key, answer) < 0))
        Py_CLEAR(answer);
    return answer;
}

DtypeObject *dtype_of(EngineObject *owner, PyArray_Descr *dtype, const char *what) {
    DtypeObject *known = look_up(&owner->dtypes, (PyObject *)dtype);
    return known ? known
                 : keep(&owner->dtypes, (PyObject *)dtype,
                        CALL_HOOK("describe_dtype", "Os", dtype, what), &DtypeType);
}

RARELY static PyObject *ask_for_kernel(EngineObject *owner, DtypeObject *dtype, PyObject *op,
                                       TermCount n_terms) {
    int counts[] = {owner->size, owner->rank + 1, owner->rank};
    return PyObject_CallMethod(owner->planner, "kernel", "OOiO", dtype->native, op, counts[n_terms],
                               n_terms == RANKS_BEFORE_THIS ? Py_True : Py_False);
}

KernelObject *kernel_of(EngineObject *owner, DtypeObject *dtype, PyObject *op, TermCount n_terms) {
    /* The factor is the run's, so all premul_sums have one kernel. */
    PyObject *key = Py_IS_TYPE(op, (PyTypeObject *)premul_sum_class) ? premul_sum_class : op;
    KernelObject *kernel = op == premul_sum_class ? NULL : look_up(&dtype->kernels[n_terms], key);
    if (!kernel)
        kernel = keep(&dtype->kernels[n_terms], key, ask_for_kernel(owner, dtype, op, n_terms),
                      &KernelType);
    if (kernel && kernel->kernel.has_raised) /* Relaxed: see `calls_python`. */
        atomic_store_explicit(&owner->engine.calls_python, true, memory_order_relaxed);
    return kernel;
}

static ChoiceObject *choice_object(Choice *choice) {
    return CONTAINER_OF(choice, ChoiceObject, choice);
}

static void forget_choices(EngineObject *owner) {
    ChoiceTable *table = &owner->engine.choices;
    pthread_mutex_lock(&table->lock);
    ChoiceEntry *entries = table->entries;
    size_t n_entries = table->n_entries;
    table->entries = NULL;
    table->n_entries = 0;
    pthread_mutex_unlock(&table->lock);
    while (n_entries--)
        Py_DECREF(choice_object(entries[n_entries].choice));
    free(entries);
}

/* Only while no run is in its second phase, which holds its choice by no reference. */
void trim_choices(EngineObject *owner) {
    if (owner->engine.choices.n_entries >= MOST_CHOICES)
        forget_choices(owner);
}

static bool find_ports(EngineObject *owner, ChoiceObject *choice) {
    if (!choice->choice.program)
        return true;
    PyObject *links = ((ProgramObject *)choice->program)->links;
    if (!(choice->choice.ports = allocate_zeros(PyTuple_GET_SIZE(links), sizeof(Port *))))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(links); i++) {
        int peer, channel;
        PortObject *port;
        if (!PyArg_Parse(PyTuple_GET_ITEM(links, i), "(ii)", &peer, &channel) ||
            !(port = find_port(owner, peer, channel)))
            return false;
        choice->choice.ports[i] = &port->port;
    }
    return true;
}

RARELY static bool ask_for_choice(EngineObject *owner, ChoiceKey key, size_t nbytes) {
    ChoiceTable *table = &owner->engine.choices;
    ChoiceObject *choice =
        (ChoiceObject *)PyObject_CallMethod(owner->planner, "choose", "iiiK", key.collective,
                                            key.root, key.needs, (unsigned long long)nbytes);
    if (!choice)
        return false;
    bool is_sound = Py_IS_TYPE(choice, &ChoiceType) && !choice->choice.ports &&
                    choice->min_bytes <= nbytes && nbytes <= choice->max_bytes;
    if (!is_sound)
        PyErr_Format(PyExc_TypeError, "expected a new Choice that holds for %zu bytes", nbytes);
    if (is_sound && find_ports(owner, choice) && !find_choice(table, key, nbytes)) {
        if (!owner->collectives.first)
            trim_choices(owner);
        ChoiceEntry entry = {key, choice->min_bytes, choice->max_bytes, &choice->choice};
        if (add_choice(table, entry))
            return true;
        PyErr_NoMemory();
    }
    Py_DECREF(choice); /* Or another thread came first. */
    return !PyErr_Occurred();
}

ChoiceObject *choice_of(EngineObject *owner, ChoiceKey key, size_t nbytes) {
    Choice *choice;
    while (!(choice = find_choice(&owner->engine.choices, key, nbytes)))
        if (!ask_for_choice(owner, key, nbytes))
            return NULL;
    return (ChoiceObject *)Py_NewRef(choice_object(choice));
}

void forget_decisions(EngineObject *owner) {
    forget_choices(owner);
    forget_answers(&owner->dtypes);
}
