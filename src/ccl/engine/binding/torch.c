/* Sees a plain CPU torch tensor as an array, through DLPack's table of C functions. Any other, and
 * any on a torch that lacks the table, goes to torch_views.py. */
#include "binding.h"

/* As much of DLPack 1.3 as we use. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t offset_bytes;
} DlTensor;

typedef struct {
    uint32_t major_version, minor_version;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, DlTensor *);
} DlExchange;

enum { DL_CPU = 1, DL_COMPLEX = 5 };

static struct {
    PyTypeObject *tensor, *parameter;
    const DlExchange *exchange;
    PyObject *numpy_dtypes, *view;
    PyObject *dtype, *is_conj, *is_neg, *storage_offset, *untyped_storage, *nbytes; /* Unbound. */
} torch;

PyObject *describe_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "O!O!OO!O(O!OOOOO)", &PyType_Type, &torch.tensor, &PyType_Type,
                          &torch.parameter, &capsule, &PyDict_Type, &torch.numpy_dtypes,
                          &torch.view, &PyGetSetDescr_Type, &torch.dtype, &torch.is_conj,
                          &torch.is_neg, &torch.storage_offset, &torch.untyped_storage,
                          &torch.nbytes))
        return NULL;
    Py_INCREF(args); /* For good. */
    const DlExchange *exchange = PyCapsule_IsValid(capsule, "dlpack_exchange_api")
                                     ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
                                     : NULL;
    torch.exchange =
        exchange && exchange->major_version == 1 && exchange->describe ? exchange : NULL;
    Py_RETURN_NONE;
}

OFF_PATH int is_torch_tensor(PyObject *value) {
    static PyObject *name;
    if (!torch.tensor && Py_TYPE(value)->tp_flags & Py_TPFLAGS_HEAPTYPE) {
        if (!name && !(name = PyUnicode_InternFromString("torch")))
            return -1;
        if (PyDict_GetItem(PyImport_GetModuleDict(), name) &&
            !succeeded(CALL_HOOK("load_torch_views", NULL)))
            return -1;
    }
    return torch.tensor && PyObject_TypeCheck(value, torch.tensor);
}

/* What a method gives, as a number; -1 if it fails. */
static Py_ssize_t ask(PyObject *object, PyObject *method) {
    PyObject *answer = object ? PyObject_CallOneArg(method, object) : NULL;
    Py_ssize_t number = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* A view may outlive the memory of its storage, which DLPack does not notice. */
static bool lies_in_storage(PyObject *tensor, size_t reach_elems, size_t itemsize) {
    Py_ssize_t offset = ask(tensor, torch.storage_offset);
    PyObject *storage = offset < 0 ? NULL : PyObject_CallOneArg(torch.untyped_storage, tensor);
    Py_ssize_t nbytes = ask(storage, torch.nbytes);
    Py_XDECREF(storage);
    return nbytes >= 0 && (offset + reach_elems) * itemsize <= (size_t)nbytes;
}

/* NULL, perhaps with no exception, if Python must look at it. */
static PyObject *view_plain(PyObject *tensor) {
    PyObject *torch_dtype = PyGetSetDescr_Type.tp_descr_get(torch.dtype, tensor, NULL);
    PyArray_Descr *dtype =
        torch_dtype ? (PyArray_Descr *)PyDict_GetItem(torch.numpy_dtypes, torch_dtype) : NULL;
    Py_XDECREF(torch_dtype);
    DlTensor seen;
    if (!dtype || torch.exchange->describe(tensor, &seen) || seen.device_type != DL_CPU ||
        !seen.data || seen.ndim > NPY_MAXDIMS)
        return NULL;
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS], itemsize = PyDataType_ELSIZE(dtype);
    size_t reach_elems = 1;
    for (int axis = 0; axis < seen.ndim; axis++) {
        if (!(shape[axis] = seen.shape[axis]))
            return NULL;
        strides[axis] = seen.strides[axis] * itemsize;
        reach_elems += (shape[axis] - 1) * seen.strides[axis];
    }
    if ((seen.code == DL_COMPLEX && ask(tensor, torch.is_conj)) || ask(tensor, torch.is_neg) ||
        !lies_in_storage(tensor, reach_elems, itemsize))
        return NULL;
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), seen.ndim, shape,
                             strides, seen.data + seen.offset_bytes, NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(tensor)) < 0)
        Py_CLEAR(array);
    return array;
}

OFF_PATH PyObject *view_torch_tensor(PyObject *tensor, const char *what) {
    bool is_plain = Py_IS_TYPE(tensor, torch.tensor) || Py_IS_TYPE(tensor, torch.parameter);
    PyObject *array = is_plain && torch.exchange ? view_plain(tensor) : NULL;
    if (array || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)))
        return array;
    PyErr_Clear();
    return PyObject_CallFunction(torch.view, "Os", tensor, what);
}
