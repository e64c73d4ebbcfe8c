// What MLX may be working on, known without asking it and so without waiting.
//
// MLX takes a graph apart as it evaluates it, with the GIL released. The hooks see each evaluation
// begin and end, and while a thread holds the GIL no other can begin. Only one that began before
// the hooks were in place goes unseen, and its thread is then still at the same instruction.

#include "probe.h"

static Py_ssize_t evaluating;
static _Thread_local Py_ssize_t evaluating_here;
static Map unseen;  // By thread state: its `place_of` when watching began.

// Whether nothing has waited for the latest `async_eval`, and the birth of its newest array.
static bool is_unawaited;
static uint64_t unawaited_order;

void begin_evaluation(void) {
    evaluating++;
    evaluating_here++;
    if (tracing.quiet) tracing.own_steps++;
    map_pop(&unseen, PyThreadState_Get());
}

void end_evaluation(void) {
    evaluating--;
    evaluating_here--;
}

void forget_other_threads(void) { evaluating = evaluating_here; }

static uint64_t newest_order;

static int note_order(PyObject *array) {
    Birth *birth = birth_of(array);
    if (birth && birth->order > newest_order) newest_order = birth->order;
    return 0;
}

// A stream runs in order, so to wait for an array is to wait for the older ones too. mlx-lm reads
// each token after it has asked for the next, and that leaves the next in flight.
void note_roots(PyObject *const *args, Py_ssize_t count, bool is_async) {
    if (!needs || !(is_async || is_unawaited)) return;
    newest_order = 0;
    for (Py_ssize_t i = 0; i < count; i++) each_array(args[i], note_order, false, 0);
    if (is_async) unawaited_order = Py_MAX(newest_order, is_unawaited ? unawaited_order : 0);
    is_unawaited = is_async || newest_order < unawaited_order;
}

void note_synchronized(void) { is_unawaited = false; }

// Call this when watching begins.
int note_unseen_threads(void) {
    for (PyThreadState *thread = first_thread(); thread; thread = PyThreadState_Next(thread)) {
        Frame *frame = thread == PyThreadState_Get() ? NULL : frame_innermost(thread);
        if (frame && map_put(&unseen, thread, place_of(frame)) < 0) return -1;
    }
    return 0;
}

void forget_unseen_threads(void) { map_clear(&unseen); }

// An evaluation can call Python, so its frame need not be the innermost.
static bool is_unseen(PyThreadState *thread) {
    void *place = map_get(&unseen, thread);
    for (Frame *frame = frame_innermost(thread); place && frame; frame = frame_caller(frame)) {
        if (place_of(frame) == place) return true;
    }
    map_pop(&unseen, thread);
    return false;
}

static PyObject *py_unseen_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    PyObject *idents = PyList_New(0);
    for (PyThreadState *at = first_thread(); idents && at; at = PyThreadState_Next(at)) {
        if (at == PyThreadState_Get() || !is_unseen(at)) continue;
        PyObject *ident = PyLong_FromUnsignedLong(at->thread_id);
        if (!ident || PyList_Append(idents, ident) < 0) Py_CLEAR(idents);
        Py_XDECREF(ident);
    }
    return idents;
}

static PyObject *py_in_flight(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(is_unawaited || evaluating > evaluating_here);
}

static PyObject *py_call_unless_evaluating(PyObject *Py_UNUSED(module), PyObject *function) {
    if (evaluating > evaluating_here) {
        PyErr_SetNone(PyExc_BlockingIOError);
        return NULL;
    }
    int collecting = PyGC_Disable();  // A finalizer could let another thread begin.
    PyObject *result = PyObject_CallNoArgs(function);
    if (collecting) PyGC_Enable();
    return result;
}

static PyObject *py_call_as_evaluation(PyObject *Py_UNUSED(module), PyObject *function) {
    begin_evaluation();
    PyObject *result = PyObject_CallNoArgs(function);
    end_evaluation();
    return result;
}

PyMethodDef evaluation_functions[] = {
    {"unseen_threads", py_unseen_threads, METH_NOARGS, NULL},
    {"in_flight", py_in_flight, METH_NOARGS, NULL},
    {"call_unless_evaluating", py_call_unless_evaluating, METH_O, NULL},
    {"call_as_evaluation", py_call_as_evaluation, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
