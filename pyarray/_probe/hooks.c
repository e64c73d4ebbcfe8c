// Standing between Python and MLX. Each of MLX's functions and methods is an object with a
// pointer to the C code that calls it. Arming swaps those pointers, so the probe sees a call
// under any name, from any thread. Disarming puts them back. But once an array has been freed, the
// calls that could fail on it keep a hook: a graph that needs the array can outlive it.

#include "probe.h"

typedef struct {
    vectorcallfunc *pointer, original, armed, guarding;
} Hook;

getbufferproc mlx_getbuffer;

static ternaryfunc mlx_call_transform;
static destructor mlx_dealloc_transform;
static Hook *hooks;
static Py_ssize_t hook_count;
static Map originals;  // By function.
static PyObject *cache_limit;  // What the program last gave `mx.set_cache_limit` while armed.

// A line that has run often calls a builtin's C code itself, if the builtin's flags are exactly the
// usual ones. So while the probe is armed, `gc.collect` has one more, which means nothing here.
static PyCFunctionObject *collect;
static PyMethodDef *usual_collect, flagged_collect;

static vectorcallfunc *pointer_of(PyObject *function) {
    return (vectorcallfunc *)((char *)function + Py_TYPE(function)->tp_vectorcall_offset);
}

PyObject *call_unhooked(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    return ((vectorcallfunc)map_get(&originals, function))(function, args, count, names);
}

// For all but evaluations, whose operations already have their streams.
static inline PyObject *call_mlx(PyObject *function, PyObject *const *args, size_t count,
                                 PyObject *names) {
    if (threads_with_a_device && lend_device() < 0) return NULL;
    calls_in_progress++;
    PyObject *result = call_unhooked(function, args, count, names);
    calls_in_progress--;
    if (refusal) settle_refusal(result);
    return threads_with_a_device ? take_device_back(result) : result;
}

static PyObject *call_transform(PyObject *transform, PyObject *args, PyObject *kwargs) {
    if (threads_with_a_device && lend_device() < 0) return NULL;
    PyObject *result = mlx_call_transform(transform, args, kwargs);
    if (threads_with_a_device) result = take_device_back(result);
    if (!result) explain_failure((PyObject *[]){transform, args}, 2, true);
    return result;
}

static inline Py_ssize_t count_of(size_t flags, PyObject *names) {
    // nanobind keeps flags of its own in the upper bits.
    return (Py_ssize_t)(uint32_t)flags + (names ? PyTuple_GET_SIZE(names) : 0);
}

// Calls what copies data into MLX.
static PyObject *call_copying(vectorcallfunc call, PyObject *source, PyObject *function,
                              PyObject *const *args, size_t count, PyObject *names) {
    PyObject *endings = begin_allocation(args, 0, source, CALL_COPY, NULL);
    if (!endings) return NULL;
    PyObject *result = call(function, args, count, names);
    if (end_allocation(endings, result ? 0 : -1) < 0) Py_CLEAR(result);
    return result;
}

static int note_uses(PyObject *const *args, size_t flags, PyObject *names) {
    if (!recording || tracing.quiet) return 0;
    Py_ssize_t count = count_of(flags, names);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (each_array(args[i], note_use, false, 0) < 0) return -1;
    }
    return 0;
}

// Ends a hook whose notes gave `status`.
static inline PyObject *finish(PyObject *result, int status) {
    if (!status && ticks >= alarm_at) status = call_watchers(false);
    if (status < 0) Py_CLEAR(result);
    return result;
}

static int follow(PyObject *function);

static PyObject *on_call(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    if (recording && note_uses(args, count, names) < 0) return NULL;
    PyObject *result = call_mlx(function, args, count, names);
    if (!result) return NULL;
    if (Py_IS_TYPE(result, PlainArray)) {  // The commonest result, spared the general case.
        return finish(result, needs && Py_REFCNT(result) == 1 ? note_birth(result) : 0);
    }
    bool is_tuple = PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result);
    PyObject *first = is_tuple ? PyTuple_GET_ITEM(result, 0) : result;
    int status = 0;
    if (Py_IS_TYPE(first, MlxFunction)) {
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

// A subclass has its own copy of this pointer. Ours can stay, since it only passes the call on
// while nothing needs it.
static void hook_buffer_of(PyTypeObject *type) {
    PyBufferProcs *buffer = type->tp_as_buffer;
    if (type != PlainArray && buffer->bf_getbuffer == mlx_getbuffer) {
        buffer->bf_getbuffer = on_getbuffer;
    }
}

int hook_subclasses(PyTypeObject *type) {
    hook_buffer_of(type);
    PyObject *subclasses =
        PyObject_CallMethod((PyObject *)&PyType_Type, "__subclasses__", "O", type);
    int status = subclasses ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < PyList_GET_SIZE(subclasses); i++) {
        status = hook_subclasses((PyTypeObject *)PyList_GET_ITEM(subclasses, i));
    }
    Py_XDECREF(subclasses);
    return status;
}

static PyObject *construct(PyObject *function, PyObject *const *args, size_t count,
                           PyObject *names) {
    PyObject *result = call_mlx(function, args, count, names);
    if (!result) return NULL;
    hook_buffer_of(Py_TYPE(args[0]));
    has_worked |= !tracing.quiet;
    int status = note_birth(args[0]);
    return finish(result, status ? status : note_uses(args, count, names));
}

static PyObject *on_construction(PyObject *function, PyObject *const *args, size_t count,
                                 PyObject *names) {
    PyObject *data = count_of(count, names) > 1 ? args[1] : NULL;
    if (!data || PyLong_Check(data) || PyFloat_Check(data) || is_array(data)) {
        return construct(function, args, count, names);
    }
    return call_copying(construct, data, function, args, count, names);
}

static PyObject *on_copy(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    PyObject *data = count_of(count, names) ? args[0] : NULL;
    return call_copying(on_call, data, function, args, count, names);
}

static PyObject *on_update(PyObject *function, PyObject *const *args, size_t count,
                           PyObject *names) {
    PyObject *result = on_call(function, args, count, names);
    return result && recording && !tracing.quiet ? finish(result, note_update(args[0])) : result;
}

// A draw with no key replaces the thread's random state, with an array that no hook sees made.
// Asking for the state would make one where there is none, so any array like a key rules it out.
static PyObject *on_draw(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    PyObject *result = on_call(function, args, count, names);
    if (!result || !recording || tracing.quiet) return result;
    for (Py_ssize_t i = 0; i < count_of(count, names); i++) {
        if (!is_array(args[i])) continue;
        PyObject *size = PyObject_GetAttrString(args[i], "nbytes");
        if (!size) return finish(result, -1);
        bool may_be_a_key = PyLong_AsDouble(size) == 2 * sizeof(uint32_t);
        Py_DECREF(size);
        if (may_be_a_key) return result;
    }
    PyObject *state = PyObject_GetAttrString(mlx_random, "state");
    PyObject *key = state ? PySequence_GetItem(state, 0) : NULL;
    Py_XDECREF(state);
    int status = !key ? -1 : is_array(key) ? note_stray(key) : 0;
    Py_XDECREF(key);
    return finish(result, status);
}

static PyObject *on_clear(PyObject *function, PyObject *const *args, size_t count,
                          PyObject *names) {
    PyObject *result = call_unhooked(function, args, count, names);
    if (result && note_clearing(function == (PyObject *)collect) < 0) Py_CLEAR(result);
    return result;
}

static PyObject *on_cache_limit(PyObject *function, PyObject *const *args, size_t count,
                                PyObject *names) {
    PyObject *result = call_unhooked(function, args, count, names);
    if (result && !tracing.quiet) Py_XSETREF(cache_limit, PyNumber_Long(args[0]));
    if (result && PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

// Python may do the call's work itself. If it declines, `usual` does.
static PyObject *unless_intercepted(vectorcallfunc usual, PyObject *function, PyObject *const *args,
                                    size_t flags, PyObject *names) {
    PyObject *result = intercepted(function, args, count_of(flags, NULL), names);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
    return usual(function, args, flags, names);
}

static PyObject *on_load(PyObject *function, PyObject *const *args, size_t flags, PyObject *names) {
    OriginKind outer = tracing.returning;
    tracing.returning = ORIGIN_LOADED;
    PyObject *result = unless_intercepted(on_call, function, args, flags, names);
    tracing.returning = outer;
    return result;
}

// `jvp` and its like, under which a compiled function runs its body and keeps no trace.
static PyObject *on_tracing(PyObject *function, PyObject *const *args, size_t count,
                            PyObject *names) {
    gradients++;
    tracing.depth++;
    PyObject *result = on_call(function, args, count, names);
    tracing.depth--;
    return result;
}

static PyObject *on_vjp(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    if (note_uses(args, count, names) < 0) return NULL;
    gradients++;
    tracing.depth++;
    PyObject *result = call_mlx(function, args, count, names);
    tracing.depth--;
    if (!result || !needs) return result;
    tracing.returning = ORIGIN_GRADIENT;
    int status = each_new_array(result, note_birth);
    tracing.returning = ORIGIN_PLAIN;
    return finish(result, status);
}

// Exporting writes out each constant's data, so what is exported is first checked for freed arrays.
static PyObject *export_checked(Py_ssize_t place, PyObject *function, PyObject *const *args,
                                size_t flags, PyObject *names) {
    Py_ssize_t count = count_of(flags, names);
    if (place >= count) return on_tracing(function, args, flags, names);
    PyObject **changed = PyMem_New(PyObject *, count), *result = NULL;
    if (!changed) return PyErr_NoMemory();
    memcpy(changed, args, (size_t)count * sizeof(PyObject *));
    if ((changed[place] = guard_export(args[place]))) {
        result = on_tracing(function, changed, (size_t)count_of(flags, NULL), names);
        Py_DECREF(changed[place]);
    }
    PyMem_Free(changed);
    return result;
}

// The function to export is the second argument, or the one called `fun`.
static PyObject *export_function(PyObject *function, PyObject *const *args, size_t flags,
                                 PyObject *names) {
    Py_ssize_t unnamed = count_of(flags, NULL), place = unnamed > 1 ? 1 : count_of(flags, names);
    for (Py_ssize_t i = 0; unnamed <= 1 && names && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i);
        if (!PyUnicode_CompareWithASCIIString(name, "fun")) place = unnamed + i;
    }
    return export_checked(place, function, args, flags, names);
}

static PyObject *on_export(PyObject *function, PyObject *const *args, size_t flags,
                           PyObject *names) {
    return unless_intercepted(export_function, function, args, flags, names);
}

static PyObject *on_exporter(PyObject *function, PyObject *const *args, size_t flags,
                             PyObject *names) {
    return export_checked(0, function, args, flags, names);
}

// Ends an evaluation of `args` that gave `status`. Takes over `endings`.
static int finish_evaluation(PyObject *endings, int status, PyObject *const *args, Py_ssize_t count,
                             bool is_async) {
    if (status) {
        explain_failure(args, count, false);
    } else {
        note_roots(args, count, is_async);
    }
    status = end_allocation(endings, status);
    return status ? status : note_evaluation();
}

// What is left of an evaluation's hook while the probe is disarmed. Plain MLX pays for this.
static PyObject *evaluate_unwatched(PyObject *function, PyObject *const *args, size_t flags,
                                    PyObject *names) {
    PyObject *result = call_unhooked(function, args, flags, names);
    if (!result) explain_failure(args, count_of(flags, names), false);
    return result;
}

// Calls MLX with the tuple of arguments that `replace` returns for those of the call.
static PyObject *call_replaced(PyObject *replace, PyObject *function, PyObject *const *args,
                               size_t flags, PyObject *names) {
    Py_ssize_t count = count_of(flags, names);
    PyObject *given = PyTuple_New(count);
    for (Py_ssize_t i = 0; given && i < count; i++) PyTuple_SET_ITEM(given, i, Py_NewRef(args[i]));
    PyObject *others = given ? PyObject_CallOneArg(replace, given) : NULL, *result = NULL;
    if (others) {
        size_t unnamed = (size_t)count_of(flags, NULL);
        result = call_unhooked(function, PySequence_Fast_ITEMS(others), unnamed, names);
    }
    Py_XDECREF(given);
    Py_XDECREF(others);
    return result;
}

static PyObject *evaluate(PyObject *function, PyObject *const *args, size_t flags, PyObject *names,
                          CallKind kind) {
    Py_ssize_t count = count_of(flags, names);
    if (raise_if_ignored() < 0) return NULL;
    PyObject *replace = NULL, *result = NULL;
    PyObject *endings = begin_allocation(args, count, NULL, kind, &replace);
    if (endings) {
        begin_evaluation();
        result = replace ? call_replaced(replace, function, args, flags, names)
                         : call_unhooked(function, args, flags, names);
        Py_XDECREF(replace);
        end_evaluation();
        int status = finish_evaluation(endings, result ? 0 : -1, args, count, kind == CALL_ASYNC);
        if (status < 0) Py_CLEAR(result);
    }
    if (!result) keep_refusal();
    return result;
}

// Passing an array to `eval` is no use of it.

static PyObject *on_eval(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    return evaluate(function, args, count, names, CALL_EVAL);
}

static PyObject *on_async_eval(PyObject *function, PyObject *const *args, size_t count,
                               PyObject *names) {
    return evaluate(function, args, count, names, CALL_ASYNC);
}

static PyObject *on_synchronize(PyObject *function, PyObject *const *args, size_t count,
                                PyObject *names) {
    PyObject *result = call_mlx(function, args, count, names);
    if (result) note_synchronized();
    return result;
}

// MLX lets go of the GIL as it evaluates, and a call such as `np.array(*args)` only borrows its
// argument. So these two take a reference, which tells other threads that the array is in use.

static PyObject *read_as(CallKind kind, PyObject *function, PyObject *const *args, size_t count,
                         PyObject *names) {
    if (note_uses(args, count, names) < 0) return NULL;
    PyObject *first = count_of(count, NULL) ? Py_NewRef(args[0]) : NULL;
    PyObject *result = evaluate(function, args, count, names, kind);
    Py_XDECREF(first);
    return result;
}

static PyObject *on_read(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    return read_as(CALL_READ, function, args, count, names);
}

static PyObject *on_view(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    return read_as(CALL_VIEW, function, args, count, names);
}

static PyObject *on_save(PyObject *function, PyObject *const *args, size_t count, PyObject *names) {
    return unless_intercepted(on_read, function, args, count, names);
}

int on_getbuffer(PyObject *array, Py_buffer *view, int flags) {
    if (note_uses(&array, 1, NULL) < 0) return -1;
    Py_INCREF(array);
    PyObject *endings = begin_allocation(&array, 1, NULL, CALL_BUFFER, NULL);
    int status = -1, failed = 0;
    if (endings) {
        begin_evaluation();
        failed = mlx_getbuffer(array, view, flags);
        end_evaluation();
        status = finish_evaluation(endings, failed, &array, 1, false);
        if (status && !failed) PyBuffer_Release(view);
    }
    if (status && !failed) keep_in_case_ignored();
    Py_DECREF(array);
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
    if (!needs) return call_transform(transform, args, kwargs);
    // A compiled function refers to its class, inputs, outputs and body. Each call of it replaces
    // every array among the outputs, and each trace every one among the inputs.
    Parts found = {.count = 0};
    MlxTransform->tp_traverse(transform, add_part, &found);
    bool has_state = found.count == 4, counts = recording && has_state && !tracing.depth;
    PyObject *arguments[] = {args, kwargs ? kwargs : Py_None, has_state ? found.parts[1] : Py_None};
    if (note_uses(arguments, 3, NULL) < 0) return NULL;
    if (!has_state) gradients++;

    uint64_t births = tracing.births;
    if (counts) {
        tracing.compiling_since = ticks + 1;
        tracing.compiled_from = frame_innermost(PyThreadState_Get());
        tracing.has_captured = false;
    }
    tracing.depth++;
    PyObject *result = call_transform(transform, args, kwargs);
    tracing.depth--;
    if (counts) tracing.compiling_since = 0;
    if (!result || !needs) return result;

    // Only a body that ran has made arrays by now.
    uint64_t operations = counts ? tracing.births - births : 0;
    int status = operations ? note_trace(transform, operations) : 0;
    if (counts && !tracing.quiet) note_replay(transform);
    tracing.returning = has_state ? ORIGIN_COMPILED : ORIGIN_GRADIENT;
    if (!status) status = each_new_array(result, note_birth);
    if (!status && has_state && !is_array(found.parts[2])) {
        status = each_array(found.parts[2], note_birth, false, 0);
    }
    tracing.returning = ORIGIN_PLAIN;
    if (!status && operations) status = each_array(found.parts[1], note_passed_on, false, 0);
    return finish(result, status);
}

static void on_transform_dealloc(PyObject *transform) {
    Stack *call = forget_traces(transform);
    mlx_dealloc_transform(transform);
    stack_release(call);
}

static void on_dealloc(PyObject *array) { forget_and_destroy(array); }

void place_hooks(void) {
    bool guards = needs || guards_freed_arrays();
    for (Hook *hook = hooks; hook < hooks + hook_count; hook++) {
        vectorcallfunc disarmed = guards && hook->guarding ? hook->guarding : hook->original;
        *hook->pointer = needs ? hook->armed : disarmed;
    }
    if (collect) collect->m_ml = needs ? &flagged_collect : usual_collect;
    PlainArray->tp_as_buffer->bf_getbuffer = guards ? on_getbuffer : mlx_getbuffer;
    MlxTransform->tp_call = guards ? on_transform : mlx_call_transform;
    PlainArray->tp_dealloc = needs ? on_dealloc : mlx_dealloc;
    MlxTransform->tp_dealloc = needs ? on_transform_dealloc : mlx_dealloc_transform;
}

int arm(void) {
    if (!hooks) {
        PyErr_SetString(PyExc_RuntimeError, "The probe is not installed.");
        return -1;
    }
    if (!needs++) place_hooks();
    return 0;
}

void disarm(void) {
    // Forgetting can run Python code, so the hooks stay in place until the last record is gone.
    while (needs == 1 && strays->ring.next != &strays->ring) birth_forget(strays->ring.next->array);
    if (--needs) return;
    note_synchronized();  // Nothing would see the wait.
    Py_CLEAR(cache_limit);
    place_hooks();
}

static const struct {
    const char *name;
    vectorcallfunc armed;
    vectorcallfunc guarding;  // Its hook once an array has been freed, if it can fail on one.
} roles[] = {
    {"call", on_call, NULL},
    {"construction", on_construction, NULL},
    {"update", on_update, NULL},
    {"copy", on_copy, NULL},
    {"draw", on_draw, NULL},
    {"clear", on_clear, NULL},
    {"cache_limit", on_cache_limit, NULL},
    {"tracing", on_tracing, NULL},
    {"vjp", on_vjp, NULL},
    {"synchronize", on_synchronize, NULL},
    {"eval", on_eval, evaluate_unwatched},
    {"async_eval", on_async_eval, evaluate_unwatched},
    {"read", on_read, evaluate_unwatched},
    {"view", on_view, evaluate_unwatched},
    {"save", on_save, evaluate_unwatched},
    {"load", on_load, NULL},
    {"export", on_export, on_export},
    {"exporter", on_exporter, on_exporter},
    {NULL, NULL, NULL},
};

static int check_compiled(PyObject *function) {
    if (PyVectorcall_Function(function) && !PyFunction_Check(function)) return 0;
    PyErr_Format(PyExc_TypeError, "%R is not compiled by nanobind", function);
    return -1;
}

static int add_hook(PyObject *entry, Hook *table, Py_ssize_t *count) {
    PyObject *function;
    const char *role;
    if (!PyArg_ParseTuple(entry, "Os", &function, &role) || check_compiled(function) < 0) return -1;
    for (int i = 0; roles[i].name; i++) {
        if (strcmp(roles[i].name, role)) continue;
        vectorcallfunc *pointer = pointer_of(Py_NewRef(function));
        if (PyCFunction_CheckExact(function)) {
            collect = (PyCFunctionObject *)function;
            flagged_collect = *(usual_collect = collect->m_ml);
            flagged_collect.ml_flags |= METH_COEXIST;
        }
        table[(*count)++] = (Hook){pointer, *pointer, roles[i].armed, roles[i].guarding};
        return map_put(&originals, function, (void *)*pointer);
    }
    PyErr_Format(PyExc_ValueError, "There is no role %s.", role);
    return -1;
}

static PyObject *py_follow(PyObject *Py_UNUSED(module), PyObject *function) {
    return check_compiled(function) < 0 || follow(function) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_install(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *entries;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &entries)) return NULL;
    if (hooks) Py_RETURN_NONE;
    Hook *table = PyMem_RawCalloc((size_t)PyList_GET_SIZE(entries) + 1, sizeof(Hook));
    if (!table) return PyErr_NoMemory();
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(entries); i++) {
        if (add_hook(PyList_GET_ITEM(entries, i), table, &count) < 0) {
            PyMem_RawFree(table);
            return NULL;
        }
    }
    mlx_call_transform = MlxTransform->tp_call;
    mlx_dealloc_transform = MlxTransform->tp_dealloc;
    hooks = table;
    hook_count = count;
    Py_RETURN_NONE;
}

static PyObject *py_is_armed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(PlainArray->tp_dealloc == on_dealloc);
}

static PyObject *py_chosen_cache_limit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return Py_NewRef(cache_limit ? cache_limit : Py_None);
}

static PyObject *py_address(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "O&", as_array, &array)) return NULL;
    if (mlx_getbuffer(array, &view, PyBUF_FULL_RO) < 0) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

PyMethodDef hook_functions[] = {
    {"install", py_install, METH_VARARGS, NULL},
    {"follow", py_follow, METH_O, NULL},
    {"is_armed", py_is_armed, METH_NOARGS, NULL},
    {"chosen_cache_limit", py_chosen_cache_limit, METH_NOARGS, NULL},
    {"address", py_address, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
