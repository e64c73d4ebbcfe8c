// Calling Python at the moments that a program's own work defines: around each call that makes MLX
// allocate, after each evaluation, after as many births as a watcher asks for, and after each call
// that gives memory back.

#include "probe.h"

// If a callback fails, it is tried again after this many ticks.
enum { RETRY_TICKS = 1024 };

// For each token, a tuple: its wish for a recording, and its callbacks or None.
static PyObject *watchers;
enum { RECORDS, CALLBACK, CLEARED };
static PyObject *before_allocations, *interceptors;
static _Thread_local PyObject *gathered;

// A program near its recursion limit must not fail any sooner for being watched.
static int unless_too_deep(int status) {
    if (!status || PyErr_Occurred() != PyExc_RecursionError) return status;
    PyErr_Clear();
    return 0;
}

static int call_watcher(PyObject *callback, bool argument, uint64_t *earliest) {
    if (callback == Py_None) return 0;
    PyObject *wanted = PyObject_CallOneArg(callback, argument ? Py_True : Py_False);
    if (!wanted) return -1;
    uint64_t tick = PyLong_Check(wanted) ? PyLong_AsUnsignedLongLongMask(wanted) : UINT64_MAX;
    if (tick < *earliest) *earliest = tick;
    Py_DECREF(wanted);
    return 0;
}

int call_watchers(bool evaluated) {
    if (tracing.quiet || !watchers || !PyDict_GET_SIZE(watchers)) return 0;
    PyObject *wishes = PyDict_Values(watchers);  // A callback may change them.
    if (!wishes) return -1;
    int status = 0;
    uint64_t earliest = UINT64_MAX;
    tracing.quiet = true;
    for (Py_ssize_t i = 0; !status && i < PyList_GET_SIZE(wishes); i++) {
        PyObject *callback = PyTuple_GET_ITEM(PyList_GET_ITEM(wishes, i), CALLBACK);
        status = call_watcher(callback, evaluated, &earliest);
    }
    tracing.quiet = false;
    alarm_at = status ? ticks + RETRY_TICKS : earliest;
    Py_DECREF(wishes);
    return unless_too_deep(status);
}

// A new watcher has its first call before anything else, in case that brings others.
static int call_new_watchers(void) { return alarm_at ? 0 : call_watchers(false); }

// Returns the result of what Python does in place of this call, or else `NotImplemented`.
PyObject *intercepted(PyObject *function, PyObject *const *args, Py_ssize_t unnamed,
                      PyObject *names) {
    if (tracing.quiet) Py_RETURN_NOTIMPLEMENTED;
    if (call_new_watchers() < 0) return NULL;
    PyObject *instead = interceptors ? Py_XNewRef(PyDict_GetItem(interceptors, function)) : NULL;
    if (!instead) Py_RETURN_NOTIMPLEMENTED;
    PyObject *result = PyObject_Vectorcall(instead, args, (size_t)unnamed, names);
    Py_DECREF(instead);
    return result;
}

static int gather(PyObject *array) { return PyList_Append(gathered, array); }

// Tells the watchers that the arrays in `args` are about to be evaluated, or with a `source` that
// it is about to be copied in. Returns what to pass to `end_allocation`, or NULL if they refuse.
// If they want other arguments, `replace` gets a function that gives those.
PyObject *begin_allocation(PyObject *const *args, Py_ssize_t count, PyObject *source,
                           CallKind kind, PyObject **replace) {
    if (tracing.quiet || !watchers || !PyDict_GET_SIZE(watchers)) Py_RETURN_NONE;
    if (call_new_watchers() < 0) return NULL;
    if (!before_allocations) Py_RETURN_NONE;
    PyObject *callback = Py_NewRef(before_allocations);
    PyObject *endings = PyList_New(0), *arrays = PyList_New(0);
    int status = endings && arrays ? 0 : -1;
    gathered = arrays;
    for (Py_ssize_t i = 0; !status && i < count; i++) {
        status = each_array(args[i], gather, false, 0);
    }
    if (!status) {
        PyObject *result = PyObject_CallFunction(callback, "OOiO", arrays,
                                                 source ? source : Py_None, (int)kind, endings);
        status = unless_too_deep(result ? 0 : -1);
        if (replace && result != Py_None) *replace = Py_XNewRef(result);
        Py_XDECREF(result);
    }
    Py_DECREF(callback);
    Py_XDECREF(arrays);
    if (status && endings) end_allocation(endings, status);
    return status ? NULL : endings;
}

// Takes over `endings` and calls each, whatever fails. The first error is the one that stays.
int end_allocation(PyObject *endings, int status) {
    PyObject *succeeded = status ? Py_False : Py_True;
    // The handler of a signal that came during the work would otherwise run inside an ending, where
    // nothing that it does is watched, and its error would cut that ending short.
    if (!status && endings != Py_None) status = PyErr_CheckSignals();
    for (Py_ssize_t i = 0; endings != Py_None && i < PyList_GET_SIZE(endings); i++) {
        PyObject *type, *error, *trace;
        PyErr_Fetch(&type, &error, &trace);
        tracing.quiet = true;
        PyObject *result = PyObject_CallOneArg(PyList_GET_ITEM(endings, i), succeeded);
        tracing.quiet = false;
        Py_XDECREF(result);
        if (status) {
            PyErr_Restore(type, error, trace);
        } else if (!result) {
            status = unless_too_deep(-1);
        }
    }
    Py_DECREF(endings);
    return status;
}

int note_evaluation(void) {
    if (!needs || tracing.quiet) return 0;
    ticks++;
    evaluations++;
    rounds += has_worked;
    has_worked = false;
    return call_watchers(true);
}

int note_clearing(bool is_collection) {
    if (tracing.quiet || !watchers) return 0;
    PyObject *wishes = PyDict_Values(watchers);
    int status = wishes ? 0 : -1;
    tracing.quiet = true;
    for (Py_ssize_t i = 0; !status && i < PyList_GET_SIZE(wishes); i++) {
        PyObject *callback = PyTuple_GET_ITEM(PyList_GET_ITEM(wishes, i), CLEARED);
        status = call_watcher(callback, is_collection, &(uint64_t){0});
    }
    tracing.quiet = false;
    Py_XDECREF(wishes);
    return unless_too_deep(status);
}

static void update_wishes(void) {
    PyObject *wish;
    recording = false;
    for (Py_ssize_t place = 0; PyDict_Next(watchers, &place, NULL, &wish);) {
        if (PyTuple_GET_ITEM(wish, RECORDS) == Py_True) recording = true;
    }
    alarm_at = PyDict_GET_SIZE(watchers) ? 0 : UINT64_MAX;
    if (!PyDict_GET_SIZE(watchers)) forget_unseen_threads();
    if (recording) return;
    forget_all_traces();
    note_origin(NULL, NULL);
}

static PyObject *py_watch(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *names[] = {"token", "recording", "callback", "cleared", NULL};
    PyObject *token, *records = Py_False, *callback = Py_None, *cleared = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O!OO", names, &token, &PyBool_Type,
                                     &records, &callback, &cleared)) {
        return NULL;
    }
    if (!watchers && !(watchers = PyDict_New())) return NULL;
    if (hook_subclasses(PlainArray) < 0) return NULL;
    PyObject *wish = PyTuple_Pack(3, records, callback, cleared);
    int known = wish ? PyDict_Contains(watchers, token) : -1;
    int status = known < 0 || (!known && arm() < 0) ? -1 : 0;
    if (!status && (status = PyDict_SetItem(watchers, token, wish)) < 0 && !known) disarm();
    if (!status && !known && PyDict_GET_SIZE(watchers) == 1) status = note_unseen_threads();
    Py_XDECREF(wish);
    update_wishes();
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_unwatch(PyObject *Py_UNUSED(module), PyObject *token) {
    int known = watchers ? PyDict_Contains(watchers, token) : 0;
    if (known < 0 || (known && PyDict_DelItem(watchers, token) < 0)) return NULL;
    if (known) {
        update_wishes();
        disarm();
    }
    Py_RETURN_NONE;
}

static PyObject *py_before_allocations(PyObject *Py_UNUSED(module), PyObject *callback) {
    Py_XSETREF(before_allocations, callback == Py_None ? NULL : Py_NewRef(callback));
    Py_RETURN_NONE;
}

static PyObject *py_intercept(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function, *instead;
    if (!PyArg_ParseTuple(args, "OO", &function, &instead)) return NULL;
    if (!interceptors && !(interceptors = PyDict_New())) return NULL;
    int status = instead == Py_None ? PyDict_DelItem(interceptors, function)
                                    : PyDict_SetItem(interceptors, function, instead);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_note_moment(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(++ticks);
}

static PyObject *py_note_work(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    has_worked = true;
    Py_RETURN_NONE;
}

static PyObject *py_quietly(PyObject *Py_UNUSED(module), PyObject *function) {
    bool before = tracing.quiet;
    tracing.quiet = true;
    PyObject *result = PyObject_CallNoArgs(function);
    tracing.quiet = before;
    return result;
}

static PyStructSequence_Field counter_fields[] = {
    {"ticks", NULL}, {"evaluations", NULL}, {"gradients", NULL}, {"own_steps", NULL},
    {"captures_used", NULL}, {"rounds", NULL}, {NULL, NULL},
};

static PyObject *py_counters(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    static PyStructSequence_Desc description = {"pyarray._probe._probe.Counters", NULL,
                                                counter_fields, 6};
    static PyTypeObject *type;
    if (!type && !(type = PyStructSequence_NewType(&description))) return NULL;
    const uint64_t values[] = {ticks, evaluations, gradients, tracing.own_steps, captures_used,
                               rounds};
    PyObject *counters = PyStructSequence_New(type);
    for (int i = 0; counters && i < description.n_in_sequence; i++) {
        PyObject *value = PyLong_FromUnsignedLongLong(values[i]);
        PyStructSequence_SET_ITEM(counters, i, value);
        if (!value) Py_CLEAR(counters);
    }
    return counters;
}

PyMethodDef watcher_functions[] = {
    {"watch", WITH_KEYWORDS(py_watch), NULL},
    {"unwatch", py_unwatch, METH_O, NULL},
    {"before_allocations", py_before_allocations, METH_O, NULL},
    {"intercept", py_intercept, METH_VARARGS, NULL},
    {"note_moment", py_note_moment, METH_NOARGS, NULL},
    {"note_work", py_note_work, METH_NOARGS, NULL},
    {"quietly", py_quietly, METH_O, NULL},
    {"counters", py_counters, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
