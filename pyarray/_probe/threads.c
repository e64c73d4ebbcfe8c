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

static PyObject *py_being_built(PyObject *Py_UNUSED(module), PyObject *args) {
    PyFrameObject *object;
    if (!PyArg_ParseTuple(args, "O!", &PyFrame_Type, &object)) return NULL;
    PyObject *found = PyList_New(0);
    // Only a frame that waits for a Python function is sure to have a stack in good order.
    Frame *frame = frame_innermost(PyThreadState_Get());
    while (frame && frame->previous != object->f_frame) frame = frame_caller(frame);
    if (!frame) return found;
    frame = object->f_frame;
    for (int i = frame_code(frame)->co_nlocalsplus; found && i < frame_slots_in_use(frame); i++) {
        PyObject *value = frame_slot(frame, i);
        bool is_container = value && (PyList_CheckExact(value) || PyDict_CheckExact(value));
        if (is_container && PyList_Append(found, value) < 0) Py_CLEAR(found);
    }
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
    {"being_built", py_being_built, METH_VARARGS, NULL},
    {"other_threads", py_other_threads, METH_NOARGS, NULL},
    {"call_together", py_call_together, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
