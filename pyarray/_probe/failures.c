// Giving a failed call the error that says why: a freed array behind it, or a watcher's refusal.

#include "probe.h"

static PyObject *explain, *check_export;

Py_ssize_t calls_in_progress;
PyObject *refusal;
static void *refused_at;

bool guards_freed_arrays(void) { return explain != NULL; }

static PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return error;
}

// Takes over the reference.
static void restore_error(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

// Lets Python replace MLX's error with one that names the freed array behind it. An opaque call
// runs the function that is its first argument, which may use any array.
void explain_failure(PyObject *const *args, Py_ssize_t count, bool is_opaque) {
    bool may_be_ours =
        PyErr_ExceptionMatches(PyExc_RuntimeError) || PyErr_ExceptionMatches(PyExc_ValueError);
    if (!explain || !may_be_ours || tracing.quiet) return;
    PyObject *error = take_error(), *arguments = PyList_New(count);
    for (Py_ssize_t i = 0; arguments && i < count; i++) {
        PyList_SET_ITEM(arguments, i, Py_NewRef(args[i]));
    }
    tracing.quiet = true;
    PyObject *nothing =
        PyObject_CallFunction(explain, "ONO", error, arguments, is_opaque ? Py_True : Py_False);
    tracing.quiet = false;
    if (nothing) {
        Py_DECREF(nothing);
        restore_error(error);
    } else {
        Py_DECREF(error);
    }
}

// What to export in place of this.
PyObject *guard_export(PyObject *exported) {
    return check_export ? PyObject_CallOneArg(check_export, exported) : Py_NewRef(exported);
}

// MLX evaluates an array that it is given as a size or an axis. If that fails, nanobind drops the
// error, and the call fails as if its argument had the wrong type. So the error is kept for it.
void keep_refusal(void) {
    if (!calls_in_progress) return;
    PyObject *error = take_error();
    refused_at = place_of(frame_innermost(PyThreadState_Get()));
    Py_XSETREF(refusal, Py_NewRef(error));
    restore_error(error);
}

// Call this with the result of one of MLX's calls, if there is a `refusal`.
void settle_refusal(PyObject *result) {
    bool is_this_calls = place_of(frame_innermost(PyThreadState_Get())) == refused_at;
    if (!is_this_calls && calls_in_progress) return;
    PyObject *error = refusal;
    refusal = NULL;
    if (is_this_calls && !result) {
        restore_error(error);
    } else {
        Py_DECREF(error);
    }
}

// NumPy ignores an error from the buffer protocol, and calls `__array__` next. A budget refuses
// that call too, but Ctrl-C comes only once. So the error is kept, with no traceback: if it has one
// later, it was not ignored.
static _Thread_local PyObject *perhaps_ignored;

void keep_in_case_ignored(void) {
    if (PyErr_ExceptionMatches(PyExc_MemoryError)) return;
    PyObject *error = take_error();
    PyException_SetTraceback(error, Py_None);
    restore_error(Py_NewRef(error));
    Py_XSETREF(perhaps_ignored, error);
}

int raise_if_ignored(void) {
    PyObject *error = perhaps_ignored;
    if (!error) return 0;
    perhaps_ignored = NULL;
    PyObject *traceback = PyException_GetTraceback(error);
    bool was_ignored = !traceback || traceback == Py_None;
    Py_XDECREF(traceback);
    if (was_ignored) restore_error(Py_NewRef(error));
    Py_DECREF(error);
    return was_ignored ? -1 : 0;
}

static PyObject *py_guard_freed_arrays(PyObject *Py_UNUSED(module), PyObject *args,
                                       PyObject *kwargs) {
    static char *names[] = {"explain", "check_export", NULL};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "$OO", names, &explain, &check_export)) {
        return NULL;
    }
    Py_INCREF(explain);
    Py_INCREF(check_export);
    place_hooks();
    Py_RETURN_NONE;
}

PyMethodDef failure_functions[] = {
    {"guard_freed_arrays", WITH_KEYWORDS(py_guard_freed_arrays), NULL},
    {NULL, NULL, 0, NULL},
};
