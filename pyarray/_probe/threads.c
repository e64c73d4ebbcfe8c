// Reading threads' frames, and steps that no other thread may come between.

#include "probe.h"

static PyObject *py_variables(PyObject *Py_UNUSED(module), PyObject *args) {
    PyFrameObject *object;
    if (!PyArg_ParseTuple(args, "O!", &PyFrame_Type, &object)) return NULL;
    int collecting = PyGC_Disable();  // A finalizer could let the frame's thread run on.
    Frame *frame = object->f_frame;
    PyCodeObject *code = frame_code(frame);
    bool has_namespace = !(code->co_flags & CO_OPTIMIZED) && frame->f_locals &&
                         PyDict_CheckExact(frame->f_locals);
    PyObject *variables = has_namespace ? PyDict_Copy(frame->f_locals) : PyDict_New();
    for (int i = 0; variables && i < code->co_nlocalsplus; i++) {
        PyObject *value = frame_variable(frame, i);
        PyObject *name = PyTuple_GET_ITEM(code->co_localsplusnames, i);
        if (value && PyDict_SetItem(variables, name, value) < 0) Py_CLEAR(variables);
    }
    if (collecting) PyGC_Enable();
    return variables;
}

static PyObject *py_being_built(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    int collecting = PyGC_Disable();
    PyObject *found = PyList_New(0);
    for (Frame *at = frame_innermost(PyThreadState_Get()); found && at; at = frame_caller(at)) {
        // Only a frame that waits for a Python function is sure to have a stack in good order.
        Frame *frame = frame_caller(at);
        if (!frame || frame != at->previous) continue;
        PyCodeObject *code = frame_code(frame);
        for (int i = code->co_nlocalsplus; found && i < frame_slots_in_use(frame); i++) {
            PyObject *value = frame_slot(frame, i);
            if (!value || !(PyList_CheckExact(value) || PyDict_CheckExact(value))) continue;
            int line = PyCode_Addr2Line(code, frame_offset(frame));
            PyObject *entry = Py_BuildValue("OiO", code, line, value);
            if (!entry || PyList_Append(found, entry) < 0) Py_CLEAR(found);
            Py_XDECREF(entry);
        }
    }
    if (collecting) PyGC_Enable();
    return found;
}

// From Python 3.14 on, an argument can borrow its caller's reference, and so is not in the count.
static int put_borrowed(Map *borrowed, Frame *innermost) {
    for (Frame *frame = innermost; frame; frame = frame_caller(frame)) {
        for (int i = 0; i < frame_code(frame)->co_nlocalsplus; i++) {
            PyObject *value = frame_slot(frame, i);
            if (!value || frame_owns_slot(frame, i)) continue;
            if (map_put(borrowed, value, value) < 0) return -1;
        }
    }
    return 0;
}

static PyObject *py_lone_variables(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    int collecting = PyGC_Disable();
    Frame *frame = frame_innermost(PyThreadState_Get());
    Map borrowed = {0};
    PyObject *found = put_borrowed(&borrowed, frame) < 0 ? NULL : PyList_New(0);
    for (; found && frame; frame = frame_caller(frame)) {
        PyCodeObject *code = frame_code(frame);
        for (int i = 0; found && i < code->co_nlocalsplus; i++) {
            PyObject *value = frame_slot(frame, i);  // A cell, if a closure has the variable too.
            if (!value || Py_REFCNT(value) > 1 || !is_array(value)) continue;
            if (map_get(&borrowed, value)) continue;
            PyObject *name = PyTuple_GET_ITEM(code->co_localsplusnames, i);
            PyObject *entry = Py_BuildValue("OOiO", value, code, frame_offset(frame), name);
            if (!entry || PyList_Append(found, entry) < 0) Py_CLEAR(found);
            Py_XDECREF(entry);
        }
    }
    map_clear(&borrowed);
    if (collecting) PyGC_Enable();
    return found;
}

// Not `sys._current_frames`, in which a collection can deadlock Python 3.11.
static PyObject *py_other_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    int collecting = PyGC_Disable();
    PyObject *tops = PyDict_New();
    for (PyThreadState *thread = first_thread(); tops && thread;
         thread = PyThreadState_Next(thread)) {
        PyFrameObject *top = thread == PyThreadState_Get() ? NULL : PyThreadState_GetFrame(thread);
        if (!top) continue;
        PyObject *ident = PyLong_FromUnsignedLong(thread->thread_id);
        if (!ident || PyDict_SetItem(tops, ident, (PyObject *)top) < 0) Py_CLEAR(tops);
        Py_XDECREF(ident);
        Py_DECREF(top);
    }
    if (collecting) PyGC_Enable();
    return tops;
}

static PyObject *py_call_together(PyObject *Py_UNUSED(module), PyObject *functions) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(functions); i++) {
        PyObject *result = PyObject_CallNoArgs(PyTuple_GET_ITEM(functions, i));
        if (!result) return NULL;
        Py_DECREF(result);
    }
    Py_RETURN_NONE;
}

PyMethodDef thread_functions[] = {
    {"variables", py_variables, METH_VARARGS, NULL},
    {"being_built", py_being_built, METH_NOARGS, NULL},
    {"lone_variables", py_lone_variables, METH_NOARGS, NULL},
    {"other_threads", py_other_threads, METH_NOARGS, NULL},
    {"call_together", py_call_together, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
