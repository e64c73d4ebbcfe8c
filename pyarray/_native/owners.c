// Who owns an array that is made now: the innermost scope that is running, or else the thread.
//
// A scope is anchored to the generator or task that opened it, and runs while that frame is on a
// thread's stack. Any other scope is anchored to its thread.

#include "probe.h"

Owner *finished;  // Takes over from threads that have ended.
Owner *unowned;   // `Array`s that nobody asked to track, such as a tracked holder's new members.
Owner *strays;    // Plain arrays outside any scope.
PyObject *thread_local_owners;

static PyObject *open_scopes;  // In order of opening.
static Map innermost;          // By anchor.
static Py_ssize_t anchored_to_frames;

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

static Owner *look_up_thread_owner(PyThreadState *thread) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("owner"))) return NULL;
    PyObject *owner = PyObject_GetAttr(thread_local_owners, name);
    if (!owner && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        owner = (PyObject *)owner_new();
        if (owner && PyObject_SetAttr(thread_local_owners, name, owner) < 0) Py_CLEAR(owner);
    }
    if (!owner) return NULL;
    Py_DECREF(owner);  // The thread keeps it.
    cached.thread = thread->id;
    cached.context = thread->context_ver;
    return cached.owner = (Owner *)owner;
}

static inline Owner *owner_of_thread(PyThreadState *thread) {
    bool known = cached.thread == thread->id && cached.context == thread->context_ver;
    return known && cached.owner ? cached.owner : look_up_thread_owner(thread);
}

Owner *thread_owner(void) { return owner_of_thread(PyThreadState_Get()); }

// Calls `visit` with each anchor that is running, innermost first, until it returns a scope.
static inline Owner *each_anchor(Owner *thread, Owner *(*visit)(void *, void *), void *context) {
    const int awaits = CO_COROUTINE | CO_ASYNC_GENERATOR | CO_ITERABLE_COROUTINE;
    Frame *frame = anchored_to_frames ? frame_innermost(PyThreadState_Get()) : NULL;
    while (frame) {
        Frame *caller = frame_caller(frame);
        if (frame_is_resumable(frame)) {
            Owner *found = frame->frame_obj ? visit(frame->frame_obj, context) : NULL;
            if (found) return found;
            // A coroutine that nothing awaits is a task. One that starts eagerly is still on its
            // parent's stack, and is none of the parent's business.
            bool awaited = caller && (frame_code(caller)->co_flags & awaits);
            if ((frame_code(frame)->co_flags & CO_COROUTINE) && !awaited) break;
        }
        frame = caller;
    }
    return visit(thread, context);
}

static Owner *innermost_at(void *anchor, void *Py_UNUSED(context)) {
    return map_get(&innermost, anchor);
}

Owner *running_owner(PyThreadState *state) {
    Owner *thread = owner_of_thread(state);
    Owner *scope = thread && innermost.used ? each_anchor(thread, innermost_at, NULL) : NULL;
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

static PyObject *owner_thread(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(((Owner *)self)->thread);
}

PyTypeObject OwnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._native._probe.Owner",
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
        {"thread", owner_thread, NULL, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL},
    },
};

// Stops the visit only if it runs out of memory.
static Owner *list_scopes_at(void *anchor, void *list) {
    for (Py_ssize_t i = open_scopes ? PyList_GET_SIZE(open_scopes) : 0; i--;) {
        Owner *scope = (Owner *)PyList_GET_ITEM(open_scopes, i);
        if (scope->anchor == anchor && PyList_Append(list, (PyObject *)scope) < 0) return scope;
    }
    return NULL;
}

static PyObject *py_running_owners(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    Owner *thread = thread_owner();
    PyObject *owners = thread ? PyList_New(0) : NULL;
    if (owners && (each_anchor(thread, list_scopes_at, owners) ||
                   PyList_Append(owners, (PyObject *)thread) < 0)) {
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
