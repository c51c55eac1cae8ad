/* Hands out loops, ours and numpy's, as capsules for the engine. _kernels.pyi describes each call.
 */
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>
#include <numpy/ufuncobject.h>

#include "arithmetic.h"

enum { MAX_OPERANDS = 3 };

static const NamedLoop *fastest_loops;

typedef struct {
    Loop loop; /* First, so that a pointer to this is a pointer to a Loop. */
    PyObject *ufunc;
} UfuncLoop;

static void release_ufunc_loop(PyObject *capsule) {
    UfuncLoop *held = PyCapsule_GetPointer(capsule, LOOP_CAPSULE);
    Py_DECREF(held->ufunc);
    PyMem_Free(held);
}

static PyObject *hold_ufunc_loop(PyUFuncObject *ufunc, int index) {
    UfuncLoop *held = PyMem_Malloc(sizeof *held);
    if (!held)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(held, LOOP_CAPSULE, release_ufunc_loop);
    if (!capsule) {
        PyMem_Free(held);
        return NULL;
    }
    held->loop = (Loop){ufunc->functions[index], ufunc->data ? ufunc->data[index] : NULL};
    held->ufunc = Py_NewRef(ufunc);
    return capsule;
}

static PyObject *ufunc_loop(PyObject *Py_UNUSED(module), PyObject *args) {
    PyUFuncObject *ufunc;
    int type_number;
    if (!PyArg_ParseTuple(args, "O!i", &PyUFunc_Type, &ufunc, &type_number))
        return NULL;
    if (ufunc->nin != 2 || ufunc->nout != 1 || ufunc->core_enabled || !ufunc->functions)
        Py_RETURN_NONE;
    for (int index = 0; index < ufunc->ntypes; index++) {
        const char *types = ufunc->types + 3 * index;
        if (types[0] == type_number && types[1] == type_number && types[2] == type_number &&
            ufunc->functions[index])
            return hold_ufunc_loop(ufunc, index);
    }
    Py_RETURN_NONE;
}

static PyObject *own_loop(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"", "", "portable", NULL};
    const char *dtype, *operation;
    int portable = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "ss|$p", names, &dtype, &operation, &portable))
        return NULL;
    const Loop *loop = find_loop(portable ? PORTABLE_LOOPS : fastest_loops, dtype, operation);
    if (!loop)
        loop = find_loop(INTEGER_LOOPS, dtype, operation);
    if (!loop)
        return PyErr_Format(PyExc_LookupError, "no loop for %s of %s", operation, dtype);
    return PyCapsule_New((void *)loop, LOOP_CAPSULE, NULL);
}

static PyObject *kernel_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyUnicode_FromString(fastest_loops == PORTABLE_LOOPS ? "portable" : "avx2");
}

static void run_on_views(const Loop *loop, const Py_buffer *views, int n_operands) {
    char *starts[MAX_OPERANDS];
    intptr_t strides[MAX_OPERANDS];
    intptr_t n_elems = views[0].len / views[0].itemsize;
    for (int i = 0; i < n_operands; i++) {
        starts[i] = views[i].buf;
        strides[i] = i == 1 && PyBytes_Check(views[i].obj) ? 0 : views[i].itemsize;
        if (strides[i] && views[i].len != n_elems * strides[i]) {
            PyErr_SetString(PyExc_ValueError, "the operands differ in length");
            return;
        }
    }
    Py_BEGIN_ALLOW_THREADS
    loop->function(starts, &n_elems, strides, loop->data);
    Py_END_ALLOW_THREADS
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *operands[MAX_OPERANDS] = {0};
    if (!PyArg_ParseTuple(args, "OOO|O", &capsule, &operands[0], &operands[1], &operands[2]))
        return NULL;
    const Loop *loop = PyCapsule_GetPointer(capsule, LOOP_CAPSULE);
    if (!loop)
        return NULL;
    Py_buffer views[MAX_OPERANDS];
    int n_operands = operands[2] ? 3 : 2, n_views = 0;
    for (; n_views < n_operands; n_views++) {
        /* Asking for no format lets bfloat16 and float8 through, which have none. */
        int flags = PyBUF_C_CONTIGUOUS | (n_views == n_operands - 1 ? PyBUF_WRITABLE : 0);
        if (PyObject_GetBuffer(operands[n_views], &views[n_views], flags) < 0)
            break;
    }
    if (n_views == n_operands)
        run_on_views(loop, views, n_operands);
    while (n_views)
        PyBuffer_Release(&views[--n_views]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ccl.engine._kernels",
    .m_size = -1,
    .m_methods =
        (PyMethodDef[]){
            {"ufunc_loop", ufunc_loop, METH_VARARGS, NULL},
            {"own_loop", (PyCFunction)(void (*)(void))own_loop, METH_VARARGS | METH_KEYWORDS, NULL},
            {"kernel_set", kernel_set, METH_NOARGS, NULL},
            {"apply", apply, METH_VARARGS, NULL},
            {0},
        },
};

PyMODINIT_FUNC PyInit__kernels(void) {
    if (PyUFunc_ImportUFuncAPI() < 0)
        return NULL;
    const NamedLoop *vector_loops = avx2_loops();
    fastest_loops = vector_loops ? vector_loops : PORTABLE_LOOPS;
    return PyModule_Create(&definition);
}
