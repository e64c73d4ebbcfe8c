// A record of each `Array`, and while the probe is armed of each plain array that it saw made.
//
// A record borrows its array, so it may exist only while the array's destructor is ours. That
// holds for `Array`s always and for plain arrays until `disarm`, which drops their records.

#include "probe.h"

static Map births;
static Birth *spare;  // Most arrays die before the next but one is made.

Birth *birth_of(PyObject *array) { return map_get(&births, array); }

static void unlink_birth(Birth *birth) {
    birth->previous->next = birth->next;
    birth->next->previous = birth->previous;
}

static void link_birth(Birth *birth, Owner *owner) {
    birth->owner = owner;
    birth->previous = owner->ring.previous;
    birth->next = &owner->ring;
    birth->previous->next = birth->next->previous = birth;
}

void birth_move(Birth *birth, Owner *owner) {
    unlink_birth(birth);
    link_birth(birth, owner);
}

static Birth *record(PyObject *array, Owner *owner) {
    Birth *birth = spare ? spare : PyMem_Malloc(sizeof(Birth));
    spare = NULL;
    if (!birth) return (Birth *)PyErr_NoMemory();
    if (map_put(&births, array, birth) < 0) {
        PyMem_Free(birth);
        return NULL;
    }
    *birth = (Birth){.array = array};
    link_birth(birth, owner);
    return birth;
}

// Returns its stack, since releasing that can run Python code.
static Stack *remove_record(PyObject *array) {
    Birth *birth = map_pop(&births, array);
    if (!birth) return NULL;
    Stack *stack = birth->stack;
    if (birth->life || birth->captured) note_death(birth);
    unlink_birth(birth);
    if (spare) PyMem_Free(spare);
    spare = birth;
    return stack;
}

void birth_forget(PyObject *array) { stack_release(remove_record(array)); }

void forget_and_destroy(PyObject *array) {
    Stack *stack = remove_record(array);
    // MLX reuses the objects of its own class only, and that saves a tenth of an operation.
    if (Py_IS_TYPE(array, TrackedArray)) set_class(array, PlainArray);
    mlx_dealloc(array);
    if (stack) stack_release(stack);
}

static void forget_stack(PyObject *array) {
    Birth *birth = birth_of(array);
    if (!birth) return;
    Stack *stack = birth->stack;
    birth->stack = NULL;
    stack_release(stack);
}

typedef enum { PLAIN, TRACKED, STRAY } Kind;

static int record_new(PyObject *array, Kind kind) {
    PyThreadState *state = PyThreadState_Get();
    Stack *stack = NULL;
    if (tracing.quiet) tracing.own_steps++;
    bool in_detail = recording && !tracing.quiet;
    if (recording && !in_detail && kind != TRACKED) return 0;
    if (in_detail && stack_capture(state, &stack) < 0) return -1;
    Owner *owner = kind == STRAY ? strays : running_owner(state);
    // Either call may have let in another thread, which may have disarmed the probe.
    bool wanted = owner && (kind == TRACKED || needs) && !birth_of(array);
    Birth *birth = wanted ? record(array, kind == TRACKED || owner->anchor ? owner : strays) : NULL;
    if (!birth) {
        stack_release(stack);
        return owner && !wanted ? 0 : -1;
    }
    birth->stack = stack;
    birth->order = birth->used = ++ticks;
    birth->round = rounds;
    birth->tracked = kind == TRACKED;
    if (!in_detail || kind == STRAY) return 0;
    tracing.births++;
    int status = log_birth(array, stack);
    if (!status && (birth = birth_of(array)) && !note_origin(array, birth->stack)) {
        forget_stack(array);
    }
    return status;
}

int note_birth(PyObject *array) { return record_new(array, PLAIN); }

// For an array that was not seen to be made, so that no scope may free it.
int note_stray(PyObject *array) { return record_new(array, STRAY); }

// For a new Python object around older data. The line that runs now did not make that data.
int note_passed_on(PyObject *array) {
    if (birth_of(array)) return 0;
    int status = note_stray(array);
    forget_stack(array);
    return status;
}

// An update in place gives the array new contents, and those are from the line that runs now.
int note_update(PyObject *array) {
    Stack *stack = NULL;
    if (stack_capture(PyThreadState_Get(), &stack) < 0) return -1;
    note_origin(array, stack);
    Birth *birth = birth_of(array);
    if (birth) {
        Stack *earlier = birth->stack;
        birth->stack = stack;
        birth->group = 0;
        stack = earlier;
    }
    ticks++;
    tracing.births++;
    stack_release(stack);
    return 0;
}

// From Python 3.15 on, MLX's class refuses an assignment to `__class__`.
int set_class(PyObject *array, PyTypeObject *type) {
    PyTypeObject *before = Py_TYPE(array);
    if (before->tp_dictoffset || type->tp_dictoffset ||
        ((before->tp_flags | type->tp_flags) & Py_TPFLAGS_MANAGED_DICT) ||
        before->tp_basicsize != type->tp_basicsize) {
        PyObject *name = PyUnicode_FromString("__class__");
        int status = name ? PyObject_GenericSetAttr(array, name, (PyObject *)type) : -1;
        Py_XDECREF(name);
        return status;
    }
    Py_INCREF(type);
    Py_SET_TYPE(array, type);
    Py_DECREF(before);
    return 0;
}

// An array stays with the scope that it was made in. Any other goes to the adopting thread.
int adopt(PyObject *array, bool is_new) {
    if (Py_IS_TYPE(array, PlainArray)) set_class(array, TrackedArray);
    if (!PyObject_TypeCheck(array, TrackedArray)) return 0;
    Birth *birth = birth_of(array);
    if (!birth && is_new) return record_new(array, TRACKED);
    if (!birth || (!birth->tracked && !birth->owner->anchor)) {
        Owner *owner = thread_owner();
        if (!owner || !((birth = birth_of(array)) || (birth = record(array, owner)))) return -1;
        birth_move(birth, owner);
    }
    birth->tracked = true;
    return 0;
}

static PyObject *py_adopt(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    int is_new;
    if (!PyArg_ParseTuple(args, "O&p", as_array, &array, &is_new)) return NULL;
    return adopt(array, is_new) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_adopt_unowned(PyObject *Py_UNUSED(module), PyObject *array) {
    if (Py_IS_TYPE(array, PlainArray)) {
        Birth *birth = birth_of(array);
        if (!birth && !(birth = record(array, unowned))) return NULL;
        if (birth->owner == strays) birth_move(birth, unowned);
        set_class(array, TrackedArray);
    }
    Py_RETURN_NONE;
}

static PyObject *py_set_class(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    PyTypeObject *type;
    if (!PyArg_ParseTuple(args, "O&O!", as_array, &array, &PyType_Type, &type)) return NULL;
    if (!PyType_IsSubtype(type, TrackedArray)) birth_forget(array);
    return set_class(array, type) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_birth_stack(PyObject *Py_UNUSED(module), PyObject *array) {
    Birth *birth = birth_of(array);
    return Py_NewRef(birth && birth->stack ? (PyObject *)birth->stack : Py_None);
}

static PyObject *py_order(PyObject *Py_UNUSED(module), PyObject *array) {
    Birth *birth = birth_of(array);
    return PyLong_FromUnsignedLongLong(birth ? birth->order : 0);
}

static PyObject *py_is_tracked(PyObject *Py_UNUSED(module), PyObject *array) {
    Birth *birth = birth_of(array);
    return PyBool_FromLong(birth && birth->tracked);
}

static PyObject *py_recorded(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long group = 0;
    if (!PyArg_ParseTuple(args, "|K", &group)) return NULL;
    PyObject *arrays = PyList_New(0);
    for (size_t i = 0; arrays && i < births.capacity; i++) {
        const Birth *birth = births.entries[i].value;
        if (!births.entries[i].key || (group && birth->group == group)) continue;
        if (Py_REFCNT(birth->array) && PyList_Append(arrays, birth->array) < 0) Py_CLEAR(arrays);
    }
    return arrays;
}

static PyObject *py_count_recorded(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromSize_t(births.used);
}

static PyObject *py_join_stable_group(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays;
    unsigned long long group;
    if (!PyArg_ParseTuple(args, "O!K", &PyList_Type, &arrays, &group)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(arrays); i++) {
        Birth *birth = birth_of(PyList_GET_ITEM(arrays, i));
        if (birth) birth->group = group;
    }
    Py_RETURN_NONE;
}

static PyObject *py_remember(PyObject *Py_UNUSED(module), PyObject *array) {
    Birth *birth = birth_of(array);
    if (birth) note_origin(array, birth->stack);  // It may be older than the model of evaluation.
    if (!birth && needs && is_array(array) && !record(array, strays)) return NULL;
    Py_RETURN_NONE;
}

PyMethodDef birth_functions[] = {
    {"adopt", py_adopt, METH_VARARGS, NULL},
    {"adopt_unowned", py_adopt_unowned, METH_O, NULL},
    {"set_class", py_set_class, METH_VARARGS, NULL},
    {"birth_stack", py_birth_stack, METH_O, NULL},
    {"order", py_order, METH_O, NULL},
    {"is_tracked", py_is_tracked, METH_O, NULL},
    {"recorded", py_recorded, METH_VARARGS, NULL},
    {"count_recorded", py_count_recorded, METH_NOARGS, NULL},
    {"join_stable_group", py_join_stable_group, METH_VARARGS, NULL},
    {"remember", py_remember, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
