// Reading the interpreter's frames in place: all that differs between versions of CPython.
//
// The public way, `f_locals`, changes the dict that `locals()` returned before Python 3.13, and
// does not say whether a variable owns its reference from 3.14 on.
#pragma once

#ifdef Py_GIL_DISABLED
#error "pyarray does not support free-threaded Python. Use a build with the GIL."
#endif

#include <opcode.h>

#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif

typedef struct _PyInterpreterFrame Frame;

static inline Frame *skip_incomplete(Frame *frame) {
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000
    while (frame && (frame->owner == FRAME_OWNED_BY_CSTACK || _PyFrame_IsIncomplete(frame))) {
#else
    while (frame && _PyFrame_IsIncomplete(frame)) {
#endif
        frame = frame->previous;
    }
    return frame;
}

static inline Frame *frame_innermost(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030D0000
    return skip_incomplete(thread->current_frame);
#else
    return skip_incomplete(thread->cframe->current_frame);
#endif
}

static inline Frame *frame_caller(Frame *frame) { return skip_incomplete(frame->previous); }

static inline PyCodeObject *frame_code(Frame *frame) {
#if PY_VERSION_HEX >= 0x030D0000
    return _PyFrame_GetCode(frame);
#else
    return frame->f_code;
#endif
}

// Of the instruction that is running, in bytes.
static inline int frame_offset(Frame *frame) {
    return _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
}

static inline bool frame_is_resumable(Frame *frame) {
    return frame->owner == FRAME_OWNED_BY_GENERATOR;
}

// Whether a generator is in the middle of a `yield from`, to which it passes a value or an error.
static inline bool frame_is_delegating(Frame *frame) {
    PyObject *instructions = PyCode_GetCode(frame_code(frame));  // Unspecialized, and cached.
    if (!instructions) {
        PyErr_Clear();
        return false;
    }
    int operation = (unsigned char)PyBytes_AS_STRING(instructions)[frame_offset(frame)];
    Py_DECREF(instructions);
    return operation == SEND || operation == YIELD_VALUE || operation == RESUME;
}

// A variable's value or cell, or NULL while it is unbound.
static inline PyObject *frame_slot(Frame *frame, int index) {
#if PY_VERSION_HEX >= 0x030E0000
    _PyStackRef slot = frame->localsplus[index];
    bool is_empty = PyStackRef_IsNull(slot) || PyStackRef_IsTaggedInt(slot);
    return is_empty ? NULL : PyStackRef_AsPyObjectBorrow(slot);
#else
    return frame->localsplus[index];
#endif
}

// An argument can borrow its caller's reference.
static inline bool frame_owns_slot(Frame *frame, int index) {
#if PY_VERSION_HEX >= 0x030E0000
    return PyStackRef_RefcountOnObject(frame->localsplus[index]);
#else
    return frame->localsplus[index] != NULL;
#endif
}

static inline PyObject *frame_variable(Frame *frame, int index) {
    PyObject *value = frame_slot(frame, index);
    _PyLocals_Kind kind = _PyLocals_GetKind(frame_code(frame)->co_localspluskinds, index);
    bool is_cell = value && (kind & (CO_FAST_CELL | CO_FAST_FREE)) && PyCell_Check(value);
    return is_cell ? PyCell_GET(value) : value;
}

static inline bool is_resumable(PyObject *object) {
    return PyGen_CheckExact(object) || PyCoro_CheckExact(object) || PyAsyncGen_CheckExact(object);
}

// The frame of a generator or coroutine, if it is running.
static inline Frame *running_frame(PyObject *object) {
    if (!is_resumable(object) || ((PyGenObject *)object)->gi_frame_state != FRAME_EXECUTING) {
        return NULL;
    }
    return (Frame *)&((PyGenObject *)object)->gi_iframe;
}

// How many slots are in use, the stack of unfinished expressions included. While the frame is
// calling C code, older Pythons do not say, and only its variables count.
static inline int frame_slots_in_use(Frame *frame) {
#if PY_VERSION_HEX >= 0x030E0000
    int known = frame->stackpointer ? (int)(frame->stackpointer - frame->localsplus) : 0;
#else
    int known = frame->stacktop;
#endif
    return Py_MAX(known, frame_code(frame)->co_nlocalsplus);
}
