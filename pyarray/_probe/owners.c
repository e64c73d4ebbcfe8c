// Who owns an array that is made now: the innermost scope that is running, or else the thread.
//
// A scope is anchored to the generator or task that opened it, and runs while that frame is on a
// thread's stack. Any other scope is anchored to its thread.

#include "probe.h"

Owner *finished;  // Takes over from threads that have ended.
Owner *unowned;   // `Array`s that nobody asked to track, such as a tracked holder's new members.
Owner *strays;    // Plain arrays outside any scope.

// A walk of the stack reads this many frames before it asks whether it has been made before.
enum { SHORT_WALK = 64 };

static PyObject *open_scopes;  // In order of opening.
static Map innermost;          // By anchor.
static Py_ssize_t anchored_to_frames;
static uint64_t openings_and_closings;

// Switching greenlets changes the context's version, as switching tasks does.
static struct {
    uint64_t thread, context;
    Owner *owner;
} cached;

Owner *owner_new(void) {
    Owner *owner = (Owner *)PyType_GenericAlloc(&OwnerType, 0);
    if (owner) owner->ring.previous = owner->ring.next = &owner->ring;
    return owner;
}

// A greenlet counts as a thread. This is its dict, or the thread's if it is the thread's first.
static PyObject *home_of_owner(void) {
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "greenlet");
    PyObject *current = module ? PyObject_CallMethod(module, "getcurrent", NULL) : NULL;
    PyObject *parent = current ? PyObject_GetAttrString(current, "parent") : NULL;
    PyObject *home = parent && parent != Py_None ? PyObject_GenericGetDict(current, NULL) : NULL;
    Py_XDECREF(parent);
    Py_XDECREF(current);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();  // The module may be half imported, or another of that name.
    if (!home) home = Py_XNewRef(PyThreadState_GetDict());
    return home ? home : PyErr_NoMemory();
}

static Owner *look_up_thread_owner(PyThreadState *thread) {
    static PyObject *key;
    if (!key && !(key = PyUnicode_InternFromString("_pyarray_owner"))) return NULL;
    PyObject *home = home_of_owner();
    if (!home) return NULL;
    PyObject *owner = PyDict_GetItem(home, key);
    if (!owner) {
        PyObject *made = (PyObject *)owner_new();
        owner = made ? PyDict_SetDefault(home, key, made) : NULL;
        Py_XDECREF(made);
    }
    Py_DECREF(home);  // The thread or the greenlet keeps it.
    if (!owner) return NULL;
    cached.thread = thread->id;
    cached.context = thread->context_ver;
    return cached.owner = (Owner *)owner;
}

static inline Owner *owner_of_thread(PyThreadState *thread) {
    bool known = cached.thread == thread->id && cached.context == thread->context_ver;
    return known && cached.owner ? cached.owner : look_up_thread_owner(thread);
}

Owner *thread_owner(void) { return owner_of_thread(PyThreadState_Get()); }

// A coroutine that nothing awaits is a task. One that starts eagerly is still on its parent's
// stack, and is none of the parent's business.
static bool is_task(Frame *frame) {
    if (!(frame_code(frame)->co_flags & CO_COROUTINE)) return false;
    Frame *caller = frame_caller(frame);
    int flags = caller ? frame_code(caller)->co_flags : 0;
    if (flags & (CO_COROUTINE | CO_ASYNC_GENERATOR | CO_ITERABLE_COROUTINE)) return false;
    return !(flags & CO_GENERATOR) || !frame_is_delegating(caller);  // As an `__await__` does.
}

// The next frame to look at for a scope that owns what this one makes.
static inline Frame *enclosing(Frame *frame) {
    return frame_is_resumable(frame) && is_task(frame) ? NULL : frame_caller(frame);
}

static inline Owner *scope_at(Frame *frame) {
    return frame_is_resumable(frame) && frame->frame_obj ? map_get(&innermost, frame->frame_obj)
                                                         : NULL;
}

// This changes when a scope opens or closes, an anchor starts or stops running, or tasks switch.
static uint64_t state_of_anchors(PyThreadState *state) {
    uint64_t hash = mixed(mixed(HASH_SEED, state->id), state->context_ver);
    hash = mixed(hash, openings_and_closings);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(open_scopes); i++) {
        PyObject *anchor = ((Owner *)PyList_GET_ITEM(open_scopes, i))->anchor;
        if (PyFrame_Check(anchor)) {
            hash = mixed(hash, (uintptr_t)((PyFrameObject *)anchor)->f_frame->previous);
        }
    }
    return hash;
}

// The innermost scope that is anchored to a frame on the stack, or NULL. A long walk is made once
// for each state of the anchors, so an operation costs no more for being deep in the stack.
static Owner *scope_on_stack(PyThreadState *state) {
    static struct {
        uint64_t anchors;
        Owner *scope;
    } walked;
    Frame *frame = frame_innermost(state);
    Owner *scope = NULL;
    Py_ssize_t left = SHORT_WALK + PyList_GET_SIZE(open_scopes);
    while (frame && !(scope = scope_at(frame)) && left--) frame = enclosing(frame);
    if (!frame || scope) return scope;
    uint64_t anchors = state_of_anchors(state);
    if (anchors == walked.anchors) return walked.scope;
    while (frame && !(scope = scope_at(frame))) frame = enclosing(frame);
    walked.anchors = anchors;
    return walked.scope = scope;
}

Owner *running_owner(PyThreadState *state) {
    Owner *thread = owner_of_thread(state);
    if (!thread || !innermost.used) return thread;
    Owner *scope = anchored_to_frames ? scope_on_stack(state) : NULL;
    if (!scope) scope = map_get(&innermost, thread);
    return scope ? scope : thread;
}

static void bequeath(Owner *owner, Owner *heir) {
    while (owner->ring.next != &owner->ring) {
        Birth *birth = owner->ring.next;
        if (birth->tracked || heir->anchor) {
            birth_move(birth, heir);
        } else {
            birth_move(birth, PyObject_TypeCheck(birth->array, TrackedArray) ? unowned : strays);
        }
    }
}

static void owner_dealloc(PyObject *self) {
    if (cached.owner == (Owner *)self) cached.owner = NULL;
    bequeath((Owner *)self, finished);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *owner_create(PyTypeObject *Py_UNUSED(type), PyObject *Py_UNUSED(args),
                              PyObject *Py_UNUSED(kwargs)) {
    return (PyObject *)owner_new();
}

static PyObject *owner_open(PyObject *self, PyObject *frame) {
    Owner *scope = (Owner *)self, *thread = thread_owner();
    if (!thread || (!open_scopes && !(open_scopes = PyList_New(0)))) return NULL;
    if (scope->anchor) return PyErr_Format(PyExc_ValueError, "The scope is already open.");
    Owner *heir = running_owner(PyThreadState_Get());
    PyObject *anchor = PyFrame_Check(frame) ? frame : (PyObject *)thread;
    if (arm() < 0) return NULL;
    Py_ssize_t count = PyList_GET_SIZE(open_scopes);
    if (PyList_Append(open_scopes, self) < 0 || map_put(&innermost, anchor, scope) < 0) {
        PyList_SetSlice(open_scopes, count, count + 1, NULL);
        disarm();
        return NULL;
    }
    scope->heir = (Owner *)Py_NewRef(heir);
    scope->anchor = Py_NewRef(anchor);
    scope->thread = PyThread_get_thread_ident();
    if (PyFrame_Check(anchor)) anchored_to_frames++;
    openings_and_closings++;
    Py_RETURN_NONE;
}

static PyObject *owner_close(PyObject *self, PyObject *Py_UNUSED(none)) {
    Owner *scope = (Owner *)self, *heir = scope->heir, *next_innermost = NULL;
    PyObject *anchor = scope->anchor;
    if (!anchor) Py_RETURN_NONE;
    Py_ssize_t position = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(open_scopes); i++) {
        if (PyList_GET_ITEM(open_scopes, i) == self) position = i;
    }
    if (PySequence_DelItem(open_scopes, position) < 0) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(open_scopes); i++) {
        Owner *other = (Owner *)PyList_GET_ITEM(open_scopes, i);
        if (other->anchor == anchor) next_innermost = other;
        if (other->heir == scope) Py_SETREF(other->heir, (Owner *)Py_NewRef(heir));
    }
    if (next_innermost) {
        map_put(&innermost, anchor, next_innermost);
    } else {
        map_pop(&innermost, anchor);
    }
    if (PyFrame_Check(anchor)) anchored_to_frames--;
    openings_and_closings++;
    bequeath(scope, heir);
    scope->heir = NULL;
    scope->anchor = NULL;
    disarm();
    Py_DECREF(heir);
    Py_DECREF(anchor);
    Py_RETURN_NONE;
}

static PyObject *owner_arrays(PyObject *self, PyObject *which) {
    Birth *ring = &((Owner *)self)->ring;
    PyObject *arrays = PyList_New(0);
    for (Birth *birth = ring->next; arrays && birth != ring; birth = birth->next) {
        bool wanted = which == Py_None || birth->tracked == (which == Py_True);
        // The destructor of a subclass can run Python code before it reaches ours.
        bool dying = Py_REFCNT(birth->array) == 0;
        if (wanted && !dying && PyList_Append(arrays, birth->array) < 0) Py_CLEAR(arrays);
    }
    return arrays;
}

static PyObject *owner_is_this_threads(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(((Owner *)self)->thread == PyThread_get_thread_ident());
}

PyTypeObject OwnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._probe._probe.Owner",
    .tp_basicsize = sizeof(Owner),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = owner_create,
    .tp_dealloc = owner_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"open", owner_open, METH_O, NULL},
        {"close", owner_close, METH_NOARGS, NULL},
        {"arrays", owner_arrays, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    },
    .tp_getset = (PyGetSetDef[]){
        {"is_this_threads", owner_is_this_threads, NULL, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL},
    },
};

static int list_scopes_at(void *anchor, PyObject *list) {
    for (Py_ssize_t i = open_scopes ? PyList_GET_SIZE(open_scopes) : 0; i--;) {
        Owner *scope = (Owner *)PyList_GET_ITEM(open_scopes, i);
        if (scope->anchor == anchor && PyList_Append(list, (PyObject *)scope) < 0) return -1;
    }
    return 0;
}

static PyObject *py_running_owners(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    Owner *thread = thread_owner();
    PyObject *owners = thread ? PyList_New(0) : NULL;
    for (Frame *at = frame_innermost(PyThreadState_Get()); owners && at; at = enclosing(at)) {
        if (scope_at(at) && list_scopes_at(at->frame_obj, owners) < 0) Py_CLEAR(owners);
    }
    if (owners && (list_scopes_at(thread, owners) || PyList_Append(owners, (PyObject *)thread))) {
        Py_CLEAR(owners);
    }
    return owners;
}

static PyObject *py_open_scopes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return open_scopes ? PySequence_List(open_scopes) : PyList_New(0);
}

PyMethodDef owner_functions[] = {
    {"running_owners", py_running_owners, METH_NOARGS, NULL},
    {"open_scopes", py_open_scopes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
