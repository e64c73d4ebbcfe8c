// The calls that led to a birth. Births that follow each other share the calls that they have in
// common, and a call is dropped with the last array that cites it.

#include "probe.h"

// Of a deeper stack, the innermost calls are kept.
enum { MAX_DEPTH = 128 };

struct Stack {
    Stack *caller;
    PyCodeObject *code;
    int offset;
    Py_ssize_t users;
};

// The latest stack, outermost call first. Its innermost call has one user for being here.
static Stack *latest[MAX_DEPTH];
static int latest_depth;

void stack_release(Stack *stack) {
    while (stack && !--stack->users) {
        Stack dead = *stack;
        PyMem_Free(stack);
        Py_DECREF(dead.code);
        stack = dead.caller;
    }
}

int stack_capture(PyThreadState *state, Stack **result) {
    Frame *frames[MAX_DEPTH];
    int depth = 0;
    for (Frame *at = frame_innermost(state); at && depth < MAX_DEPTH; at = frame_caller(at)) {
        frames[depth++] = at;
    }
    Stack *earlier = latest_depth ? latest[latest_depth - 1] : NULL, *stack = NULL;
    int level = 0;
    for (; level < depth; level++) {
        Frame *frame = frames[depth - 1 - level];
        Stack call = {stack, frame_code(frame), frame_offset(frame), 0};
        Stack *known = level < latest_depth ? latest[level] : NULL;
        if (!known || known->caller != stack || known->code != call.code ||
            known->offset != call.offset) {
            if (!(known = PyMem_Malloc(sizeof(Stack)))) break;
            *known = call;
            Py_INCREF(call.code);
            if (stack) stack->users++;
        }
        latest[level] = stack = known;
    }
    latest_depth = level;
    if (stack) stack->users += level == depth ? 2 : 1;
    stack_release(earlier);
    if (level < depth) {
        PyErr_NoMemory();
        return -1;
    }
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
