/* Notes which line of the user's program made a call. Only an error turns that into text. */
#include "binding.h"

enum { N_KNOWN_FILES = 61 };
typedef enum { LIBRARY_CODE, INSTALLED_CODE, USERS_CODE } CodeKind;

static bool lies_in(PyObject *file, PyObject *folders) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(folders); i++)
        if (PyUnicode_Tailmatch(file, PyList_GET_ITEM(folders, i), 0, PY_SSIZE_T_MAX, -1))
            return true;
    return false;
}

static CodeKind kind_of_code(PyObject *code) {
    static PyObject *latest_file; /* That was found to be the user's. */
    static PyObject *library_files[N_KNOWN_FILES];
    if (!code || !PyCode_Check(code))
        return LIBRARY_CODE;
    PyObject *file = ((PyCodeObject *)code)->co_filename;
    if (file == latest_file)
        return USERS_CODE;
    PyObject **known = &library_files[((uintptr_t)file >> 4) % N_KNOWN_FILES];
    if (file == *known)
        return LIBRARY_CODE;
    if (lies_in(file, library_folders)) {
        Py_XSETREF(*known, Py_NewRef(file));
        return LIBRARY_CODE;
    }
    if (lies_in(file, installed_folders))
        return INSTALLED_CODE;
    Py_XSETREF(latest_file, Py_NewRef(file));
    return USERS_CODE;
}

/* The code that this thread is running, or NULL; on 3.11, outside our own. The stable way makes an
 * object of each frame, which costs a sixth of a small call if the caller is a short function. */
#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>

static PyObject *running_code(int *instruction) {
    _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    while (frame && kind_of_code((PyObject *)frame->f_code) == LIBRARY_CODE)
        frame = frame->previous;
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

/* The innermost frame of the user's, from this one outward. If the program is itself installed,
 * the innermost of installed code; else None. */
OFF_PATH PyObject *users_frame(PyObject *Py_UNUSED(module), PyObject *start) {
    PyFrameObject *frame = PyFrame_Check(start) ? (PyFrameObject *)Py_NewRef(start) : NULL;
    PyObject *best = Py_NewRef(Py_None);
    for (CodeKind best_kind = LIBRARY_CODE; frame;) {
        PyObject *code = (PyObject *)PyFrame_GetCode(frame);
        CodeKind kind = kind_of_code(code);
        Py_DECREF(code);
        if (kind > best_kind) {
            best_kind = kind;
            Py_SETREF(best, Py_NewRef(frame));
        }
        Py_SETREF(frame, kind == USERS_CODE ? NULL : PyFrame_GetBack(frame));
    }
    return best;
}

void note_caller(RunObject *run) {
    if (kind_of_code(run->code = running_code(&run->instruction)) == USERS_CODE)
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
