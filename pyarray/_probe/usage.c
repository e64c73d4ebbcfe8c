// What a recording needs beyond births: when each array was last used, which lines ask for large
// buffers, and which compiled functions are traced again. None of it runs for a scope alone.

#include "probe.h"

#include <structmember.h>

// Smaller buffers do not fill a cache, and more births than this add nothing to the picture.
enum { LARGE_BYTES = 16 << 10, MOST_LOGGED = 2048 };

struct Life {
    PyObject_HEAD
    unsigned long long born, round, used, died, ended;
    char captured;
};

typedef struct {
    uint64_t traces, operations;
    Stack *call;
    bool captures;
} Compiled;

static Map compiled;  // By function.
static uint64_t lost_captures;
static PyObject *birth_log;
static OriginHook origin_hook;

// A function that each layer calls is traced under the first. Its replays must not all name that.
static bool holds_for_replays(const Stack *stack) {
    if (!tracing.compiling_since) return false;
    const void *caller = frame_module(tracing.compiled_from);
    return !caller || caller != stack_module(stack);
}

// Returns whether the array was made there. With no array, the origins are forgotten. Either can
// run Python code.
bool note_origin(PyObject *array, Stack *stack) {
    if (!origin_hook || (array && !(stack && recording))) return true;
    OriginKind kind = tracing.returning;
    if (kind == ORIGIN_COMPILED && stack_module(stack)) kind = ORIGIN_COMPILED_IN_MODULE;
    if (kind == ORIGIN_GRADIENT && tracing.compiling_since) {
        kind = ORIGIN_TRACED_GRADIENT;
    } else if (array && holds_for_replays(stack)) {
        kind = ORIGIN_TRACED;
    }
    return origin_hook(array, (PyObject *)stack, kind);
}

int note_use(PyObject *array) {
    Birth *birth = birth_of(array);
    // Such as a transform's stand-in for its argument. Its first use is the nearest to its birth.
    if (!birth) return Py_IS_TYPE(array, PlainArray) ? note_stray(array) : 0;
    birth->used = ticks;
    if (birth->order < tracing.compiling_since) birth->captured = tracing.has_captured = true;
    if (birth->life) {
        birth->life->used = ticks;
        birth->life->captured = birth->captured;
    }
    return 0;
}

void note_death(Birth *birth) {
    if (birth->captured) lost_captures++;
    if (birth->life) {
        birth->life->died = evaluations + 1;
        birth->life->ended = ticks;
    }
    Py_CLEAR(birth->life);
}

int log_birth(PyObject *array, Stack *stack) {
    if (!birth_log || PyList_GET_SIZE(birth_log) >= MOST_LOGGED) return 0;
    int collecting = PyGC_Disable();  // A finalizer could end the recording.
    PyObject *size = PyObject_GetAttrString(array, "nbytes"), *entry = NULL;
    int status = size ? 0 : -1;
    if (size && PyLong_AsDouble(size) >= LARGE_BYTES) {
        entry = Py_BuildValue("ON", size, stack_as_list(stack));
        status = entry ? PyList_Append(birth_log, entry) : -1;
    }
    Py_XDECREF(size);
    Py_XDECREF(entry);
    if (collecting) PyGC_Enable();
    return status;
}

int note_trace(PyObject *function, uint64_t operations) {
    Stack *call = NULL;
    if (stack_capture(PyThreadState_Get(), &call) < 0) return -1;
    Compiled *known = map_get(&compiled, function);
    if (!known && recording) {
        known = PyMem_Calloc(1, sizeof(Compiled));
        if (known && map_put(&compiled, function, known) < 0) {
            PyMem_Free(known);
            stack_release(call);
            return -1;
        }
    }
    if (known) {
        Stack *earlier = known->call;
        *known = (Compiled){known->traces + 1, known->operations + operations, call,
                            known->captures || tracing.has_captured};
        call = earlier;
    }
    stack_release(call);
    return 0;
}

// A trace uses its constants unseen. One from before the recording may have any.
void note_replay(PyObject *function) {
    Compiled *known = map_get(&compiled, function);
    if (!known || known->captures) captures_used = ticks;
}

// Returns the stack of its last trace, since releasing that can run Python code.
Stack *forget_traces(const void *function) {
    Compiled *known = map_pop(&compiled, function);
    Stack *call = known ? known->call : NULL;
    PyMem_Free(known);
    return call;
}

void forget_all_traces(void) {
    for (size_t i = 0; compiled.used; i = (i + 1) % compiled.capacity) {
        if (i < compiled.capacity) stack_release(forget_traces(compiled.entries[i].key));
    }
}

PyTypeObject LifeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._probe._probe.Life",
    .tp_basicsize = sizeof(Life),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_members = (PyMemberDef[]){
        {"born", T_ULONGLONG, offsetof(Life, born), READONLY, NULL},
        {"round", T_ULONGLONG, offsetof(Life, round), READONLY, NULL},
        {"used", T_ULONGLONG, offsetof(Life, used), READONLY, NULL},
        {"died", T_ULONGLONG, offsetof(Life, died), READONLY, NULL},
        {"ended", T_ULONGLONG, offsetof(Life, ended), READONLY, NULL},
        {"captured", T_BOOL, offsetof(Life, captured), READONLY, NULL},
        {NULL, 0, 0, 0, NULL},
    },
};

static PyObject *py_life(PyObject *Py_UNUSED(module), PyObject *array) {
    Birth *birth = birth_of(array);
    if (!birth) Py_RETURN_NONE;
    if (!birth->life) {
        if (!(birth->life = (Life *)PyType_GenericAlloc(&LifeType, 0))) return NULL;
        birth->life->born = birth->order;
        birth->life->round = birth->round;
        birth->life->used = birth->used;
        birth->life->captured = birth->captured;
    }
    return Py_NewRef(birth->life);
}

static PyObject *py_traced(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    int collecting = PyGC_Disable();  // A collection could drop one of them.
    PyObject *found = PyList_New(0);
    for (size_t i = 0; found && i < compiled.capacity; i++) {
        Compiled *known = compiled.entries[i].value;
        if (!known) continue;
        PyObject *entry = Py_BuildValue("OKKNN", compiled.entries[i].key,
                                        (unsigned long long)known->traces,
                                        (unsigned long long)known->operations,
                                        stack_as_list(known->call),
                                        PyBool_FromLong(known->captures));
        if (!entry || PyList_Append(found, entry) < 0) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    if (collecting) PyGC_Enable();
    return found;
}

static PyObject *py_lost_captures(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(lost_captures);
}

static PyObject *py_log_births(PyObject *Py_UNUSED(module), PyObject *log) {
    Py_XSETREF(birth_log, PyList_Check(log) ? Py_NewRef(log) : NULL);
    Py_RETURN_NONE;
}

static PyObject *py_send_origins(PyObject *Py_UNUSED(module), PyObject *capsule) {
    origin_hook = (OriginHook)PyCapsule_GetPointer(capsule, ORIGIN_CAPSULE);
    return origin_hook ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_is_tracing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(tracing.depth);
}

PyMethodDef usage_functions[] = {
    {"is_tracing", py_is_tracing, METH_NOARGS, NULL},
    {"send_origins", py_send_origins, METH_O, NULL},
    {"life", py_life, METH_O, NULL},
    {"traced", py_traced, METH_NOARGS, NULL},
    {"lost_captures", py_lost_captures, METH_NOARGS, NULL},
    {"log_births", py_log_births, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
