// The calls that led to a birth. Births that follow each other share the calls that they have in
// common, and a call is dropped with the last array that cites it.

#include "probe.h"

// Of a deeper stack, the innermost calls are kept.
enum { MAX_DEPTH = 128 };

struct Stack {
    PyObject_HEAD
    Stack *caller;
    PyCodeObject *code;
    int offset;
    const void *module;  // Only its address: the stack must not keep a model alive.
};

// The latest stack, outermost call first. Its innermost call has a reference for being here.
static Stack *latest[MAX_DEPTH];
static int latest_depth;
static Frame *launcher;  // It and its callers are no part of the program.

static void stack_dealloc(Stack *stack) {
    Stack dead = *stack;
    PyObject_Free(stack);
    Py_DECREF(dead.code);
    stack_release(dead.caller);
}

// An `nn.Module` is a kind of dict, and is the `self` of its methods. A function that only takes one,
// such as `train(model)`, is no part of it.
static const void *module_of(Frame *frame) {
    PyCodeObject *code = frame_code(frame);
    PyObject *first = code->co_argcount ? frame_variable(frame, 0) : NULL;
    if (!first || !PyDict_Check(first) || PyDict_CheckExact(first)) return NULL;
    PyObject *name = PyTuple_GET_ITEM(code->co_localsplusnames, 0);
    bool is_self = PyUnicode_GET_LENGTH(name) == 4 && !memcmp(PyUnicode_DATA(name), "self", 4);
    return is_self ? first : NULL;
}

int stack_capture(PyThreadState *state, Stack **result) {
    Frame *frames[MAX_DEPTH];
    int depth = 0;
    for (Frame *at = frame_innermost(state); at && at != launcher; at = frame_caller(at)) {
        frames[depth++] = at;
        if (depth == MAX_DEPTH) break;
    }
    Stack *earlier = latest_depth ? latest[latest_depth - 1] : NULL, *stack = NULL;
    int level = 0;
    for (; level < depth; level++) {
        Frame *frame = frames[depth - 1 - level];
        PyCodeObject *code = frame_code(frame);
        int offset = frame_offset(frame);
        const void *module = module_of(frame);
        Stack *known = level < latest_depth ? latest[level] : NULL;
        if (!known || known->caller != stack || known->code != code || known->offset != offset ||
            known->module != module) {
            if (!(known = PyObject_New(Stack, &StackType))) break;
            known->caller = (Stack *)Py_XNewRef((PyObject *)stack);
            known->code = (PyCodeObject *)Py_NewRef(code);
            known->offset = offset;
            known->module = module;
        } else {
            Py_INCREF(known);
        }
        Py_XDECREF(stack);  // Its callee now refers to it, so this frees nothing.
        latest[level] = stack = known;
    }
    latest_depth = level;
    if (level == depth) Py_XINCREF(stack);
    stack_release(earlier);
    if (level < depth) return -1;
    *result = stack;
    return 0;
}

// The code and line of each call, innermost first.
PyObject *stack_as_list(const Stack *stack) {
    PyObject *calls = PyList_New(0);
    for (; calls && stack; stack = stack->caller) {
        int line = PyCode_Addr2Line(stack->code, stack->offset);
        PyObject *call = Py_BuildValue("Oi", stack->code, line);
        if (!call || PyList_Append(calls, call) < 0) Py_CLEAR(calls);
        Py_XDECREF(call);
    }
    return calls;
}

static PyObject *get_calls(PyObject *stack, void *Py_UNUSED(closure)) {
    return stack_as_list((Stack *)stack);
}

static PyObject *get_key(PyObject *object, void *Py_UNUSED(closure)) {
    uint64_t key = HASH_SEED;
    for (const Stack *stack = (Stack *)object; stack; stack = stack->caller) {
        key = mixed(mixed(key, (uintptr_t)stack->code), (uint64_t)stack->offset);
    }
    return PyLong_FromUnsignedLongLong(key);
}

// These two give the innermost module among the callers.

const void *stack_module(const Stack *stack) {
    while (stack && !stack->module) stack = stack->caller;
    return stack ? stack->module : NULL;
}

const void *frame_module(Frame *frame) {
    while (frame && !module_of(frame)) frame = frame_caller(frame);
    return frame ? module_of(frame) : NULL;
}

static PyObject *get_module(PyObject *stack, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr((void *)stack_module((Stack *)stack));
}

PyTypeObject StackType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._probe._probe.Stack",
    .tp_basicsize = sizeof(Stack),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)stack_dealloc,
    .tp_getset = (PyGetSetDef[]){
        {"calls", get_calls, NULL, NULL, NULL},
        {"key", get_key, NULL, NULL, NULL},
        {"module", get_module, NULL, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL},
    },
};

static PyObject *py_call_as_program(PyObject *Py_UNUSED(module), PyObject *function) {
    Frame *outer = launcher;
    launcher = frame_innermost(PyThreadState_Get());
    PyObject *result = PyObject_CallNoArgs(function);
    launcher = outer;
    return result;
}

PyMethodDef stack_functions[] = {
    {"call_as_program", py_call_as_program, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
