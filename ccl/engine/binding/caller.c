/* Notes which line of the user's program made a call. Only an error turns that into text. */
#include "binding.h"

/* The code that this thread is running, or NULL. The stable way to it makes an object of the
 * frame, which costs a sixth of a small call if the caller is a short function. */
#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>

static PyObject *running_code(int *instruction) {
    _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    if (!frame)
        return NULL;
    *instruction = _PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT);
    return Py_NewRef(frame->f_code);
}
#else
static PyObject *running_code(int *instruction) {
#if PY_VERSION_HEX < 0x030D0000
    struct _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
#else
    struct _PyInterpreterFrame *frame = PyThreadState_Get()->current_frame;
#endif
    if (!frame)
        return NULL;
    *instruction = PyUnstable_InterpreterFrame_GetLasti(frame);
    return PyUnstable_InterpreterFrame_GetCode(frame);
}
#endif

static bool is_users(PyObject *code) {
    static PyObject *latest_file; /* That was found to be the user's. */
    if (!code || !PyCode_Check(code))
        return false;
    PyObject *file = ((PyCodeObject *)code)->co_filename;
    if (file == latest_file)
        return true;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(library_folders); i++)
        if (PyUnicode_Tailmatch(file, PyList_GET_ITEM(library_folders, i), 0, PY_SSIZE_T_MAX, -1))
            return false;
    Py_XSETREF(latest_file, Py_NewRef(file));
    return true;
}

/* The innermost frame of the user's, from this one outward; None if there is none. */
OFF_PATH PyObject *users_frame(PyObject *Py_UNUSED(module), PyObject *start) {
    PyFrameObject *frame = PyFrame_Check(start) ? (PyFrameObject *)Py_NewRef(start) : NULL;
    while (frame) {
        PyObject *code = (PyObject *)PyFrame_GetCode(frame);
        bool is_found = is_users(code);
        Py_DECREF(code);
        if (is_found)
            return (PyObject *)frame;
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_RETURN_NONE;
}

void note_caller(RunObject *run) {
    if (is_users(run->code = running_code(&run->instruction)))
        return;
    Py_CLEAR(run->code);
    PyObject *start = (PyObject *)PyEval_GetFrame(),
             *frame = users_frame(NULL, start ? start : Py_None);
    if (frame != Py_None) {
        run->code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        run->instruction = PyFrame_GetLasti((PyFrameObject *)frame);
    }
    Py_DECREF(frame);
}
