// Standing between Python and MLX. Each of MLX's functions and methods is an object with a
// pointer to the C code that calls it. Arming swaps those pointers, so the probe sees a call
// under any name, from any thread. Disarming puts them back.

#include "probe.h"

// MLX's own trees are far shallower. Stopping here keeps the C stack small.
enum { MAX_NESTING = 64 };

typedef struct {
    vectorcallfunc *pointer, original, ours;
} Hook;

Py_ssize_t needs;
bool wants_stacks;
destructor mlx_dealloc;
getbufferproc mlx_getbuffer;

static ternaryfunc mlx_call_transform;
static Hook *hooks;
static Py_ssize_t hook_count;
static Map originals;  // By function.
static PyObject *watchers;  // Each token's wish for stacks, and its callback or None.
static uint64_t evaluations;
static _Thread_local bool in_callback;

static int each_array(PyObject *tree, int (*action)(PyObject *), bool only_new, int depth) {
    // What MLX only passed on has a reference from somewhere else too.
    if (only_new && Py_REFCNT(tree) > 1) return 0;
    if (Py_IS_TYPE(tree, PlainArray)) return action(tree);
    if (depth == MAX_NESTING) return 0;
    bool is_dict = PyDict_Check(tree);
    if (!is_dict && !PyList_Check(tree) && !PyTuple_Check(tree)) return 0;
    int status = 0;
    Py_INCREF(tree);
    if (is_dict) {
        PyObject *value;
        for (Py_ssize_t place = 0; !status && PyDict_Next(tree, &place, NULL, &value);) {
            status = each_array(value, action, only_new, depth + 1);
        }
    } else {
        for (Py_ssize_t i = 0; !status && i < Py_SIZE(tree); i++) {
            status = each_array(PySequence_Fast_GET_ITEM(tree, i), action, only_new, depth + 1);
        }
    }
    Py_DECREF(tree);
    return status;
}

int each_new_array(PyObject *result, int (*action)(PyObject *)) {
    return each_array(result, action, true, 0);
}

static vectorcallfunc *pointer_of(PyObject *function) {
    return (vectorcallfunc *)((char *)function + Py_TYPE(function)->tp_vectorcall_offset);
}

static inline PyObject *call_mlx(PyObject *function, PyObject *const *args, size_t count,
                                 PyObject *names) {
    return ((vectorcallfunc)map_get(&originals, function))(function, args, count, names);
}

static int follow(PyObject *function);

static PyObject *on_call(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    PyObject *result = call_mlx(function, args, count, names);
    if (!result) return NULL;
    int status = 0;
    bool is_tuple = PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result);
    PyObject *first = is_tuple ? PyTuple_GET_ITEM(result, 0) : result;
    if (Py_IS_TYPE(result, PlainArray)) {  // The commonest result, spared the general case.
        if (needs && Py_REFCNT(result) == 1) status = note_birth(result);
    } else if (Py_IS_TYPE(first, MlxFunction)) {
        status = follow(first);
    } else if (needs) {
        status = each_new_array(result, note_birth);
    }
    if (status < 0) Py_CLEAR(result);
    return result;
}

// A function made at run time, such as a custom kernel, keeps its hook for good: to find it again
// at each arming would take a list that keeps it alive, or a scan of the heap.
static int follow(PyObject *function) {
    vectorcallfunc *pointer = pointer_of(function);
    if (*pointer == on_call) return 0;
    if (map_put(&originals, function, (void *)*pointer) < 0) return -1;
    *pointer = on_call;
    return 0;
}

static PyObject *on_construction(PyObject *function, PyObject *const *args, size_t count,
                                 PyObject *names) {
    PyObject *result = call_mlx(function, args, count, names);
    if (result && note_birth(args[0]) < 0) Py_CLEAR(result);
    return result;
}

static int note_evaluation(void) {
    if (!needs || in_callback) return 0;
    evaluations++;
    if (!watchers || !PyDict_GET_SIZE(watchers)) return 0;
    PyObject *wishes = PyDict_Values(watchers);  // A callback may change them.
    if (!wishes) return -1;
    int status = 0;
    in_callback = true;
    for (Py_ssize_t i = 0; !status && i < PyList_GET_SIZE(wishes); i++) {
        PyObject *callback = PyTuple_GET_ITEM(PyList_GET_ITEM(wishes, i), 1);
        PyObject *result = callback == Py_None ? Py_NewRef(Py_None) : PyObject_CallNoArgs(callback);
        status = result ? 0 : -1;
        Py_XDECREF(result);
    }
    in_callback = false;
    Py_DECREF(wishes);
    return status;
}

// MLX lets go of the GIL as it evaluates, and a call such as `np.array(*args)` only borrows its
// argument. So these two take a reference, which tells other threads that the array is in use.

static PyObject *on_evaluation(PyObject *function, PyObject *const *args, size_t count,
                               PyObject *names) {
    PyObject *first = PyVectorcall_NARGS(count) ? Py_NewRef(args[0]) : NULL;
    PyObject *result = call_mlx(function, args, count, names);
    Py_XDECREF(first);
    if (result && note_evaluation() < 0) Py_CLEAR(result);
    return result;
}

int on_getbuffer(PyObject *array, Py_buffer *view, int flags) {
    Py_INCREF(array);
    int status = mlx_getbuffer(array, view, flags);
    Py_DECREF(array);
    if (!status && (status = note_evaluation()) < 0) PyBuffer_Release(view);
    return status;
}

typedef struct {
    PyObject *parts[4];
    int count;
} Parts;

static int add_part(PyObject *part, void *context) {
    Parts *found = context;
    if (found->count < 4) found->parts[found->count] = part;
    found->count++;
    return 0;
}

static PyObject *on_transform(PyObject *transform, PyObject *args, PyObject *kwargs) {
    PyObject *result = mlx_call_transform(transform, args, kwargs);
    if (!result || !needs) return result;
    // A compiled function refers to its class, inputs, outputs and body. Each call of it replaces
    // every array among the outputs.
    Parts found = {.count = 0};
    MlxTransform->tp_traverse(transform, add_part, &found);
    PyObject *outputs = found.count == 4 && !is_array(found.parts[2]) ? found.parts[2] : Py_None;
    if (each_new_array(result, note_birth) < 0 || each_array(outputs, note_birth, false, 0) < 0) {
        Py_CLEAR(result);
    }
    return result;
}

static void on_dealloc(PyObject *array) { forget_and_destroy(array); }

int arm(void) {
    if (!hooks) {
        PyErr_SetString(PyExc_RuntimeError, "The probe is not installed.");
        return -1;
    }
    if (needs++) return 0;
    for (Py_ssize_t i = 0; i < hook_count; i++) *hooks[i].pointer = hooks[i].ours;
    PlainArray->tp_dealloc = on_dealloc;
    PlainArray->tp_as_buffer->bf_getbuffer = on_getbuffer;
    MlxTransform->tp_call = on_transform;
    return 0;
}

void disarm(void) {
    // Forgetting can run Python code, so the hooks stay in place until the last record is gone.
    while (needs == 1 && strays->ring.next != &strays->ring) birth_forget(strays->ring.next->array);
    if (--needs) return;
    for (Py_ssize_t i = 0; i < hook_count; i++) *hooks[i].pointer = hooks[i].original;
    PlainArray->tp_dealloc = mlx_dealloc;
    PlainArray->tp_as_buffer->bf_getbuffer = mlx_getbuffer;
    MlxTransform->tp_call = mlx_call_transform;
}

static PyObject *py_install(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *groups[4];
    const vectorcallfunc ours[4] = {on_call, on_construction, on_evaluation, NULL};
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyList_Type, &groups[0], &PyList_Type, &groups[1],
                          &PyList_Type, &groups[2], &PyList_Type, &groups[3])) {
        return NULL;
    }
    if (hooks) Py_RETURN_NONE;
    Py_ssize_t total = 0, count = 0;
    for (int group = 0; group < 4; group++) {
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(groups[group]); i++, total++) {
            PyObject *function = PyList_GET_ITEM(groups[group], i);
            if (!PyVectorcall_Function(function) || PyFunction_Check(function)) {
                return PyErr_Format(PyExc_TypeError, "%R is not compiled by nanobind", function);
            }
        }
    }
    Hook *table = PyMem_RawCalloc((size_t)total, sizeof(Hook));
    if (!table) return PyErr_NoMemory();
    for (int group = 0; group < 4; group++) {
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(groups[group]); i++) {
            PyObject *function = PyList_GET_ITEM(groups[group], i);
            vectorcallfunc *pointer = pointer_of(function);
            if (ours[group] ? map_put(&originals, function, (void *)*pointer) : follow(function)) {
                PyMem_RawFree(table);
                return NULL;
            }
            if (ours[group]) {
                Py_INCREF(function);
                table[count++] = (Hook){pointer, *pointer, ours[group]};
            }
        }
    }
    mlx_call_transform = MlxTransform->tp_call;
    hooks = table;
    hook_count = count;
    Py_RETURN_NONE;
}

static void update_wishes(void) {
    PyObject *wish;
    wants_stacks = false;
    for (Py_ssize_t place = 0; PyDict_Next(watchers, &place, NULL, &wish);) {
        if (PyTuple_GET_ITEM(wish, 0) == Py_True) wants_stacks = true;
    }
}

static PyObject *py_watch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *token, *stacks, *callback;
    if (!PyArg_ParseTuple(args, "OO!O", &token, &PyBool_Type, &stacks, &callback)) return NULL;
    if (!watchers && !(watchers = PyDict_New())) return NULL;
    PyObject *wish = PyTuple_Pack(2, stacks, callback);
    int known = wish ? PyDict_Contains(watchers, token) : -1;
    int status = known < 0 || (!known && arm() < 0) ? -1 : 0;
    if (!status && (status = PyDict_SetItem(watchers, token, wish)) < 0 && !known) disarm();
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

static PyObject *py_is_armed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(PlainArray->tp_dealloc == on_dealloc);
}

static PyObject *py_evaluations(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(evaluations);
}

static PyObject *py_address(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "O!", PlainArray, &array)) return NULL;
    if (mlx_getbuffer(array, &view, PyBUF_FULL_RO) < 0) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

PyMethodDef hook_functions[] = {
    {"install", py_install, METH_VARARGS, NULL},
    {"watch", py_watch, METH_VARARGS, NULL},
    {"unwatch", py_unwatch, METH_O, NULL},
    {"is_armed", py_is_armed, METH_NOARGS, NULL},
    {"evaluations", py_evaluations, METH_NOARGS, NULL},
    {"address", py_address, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
