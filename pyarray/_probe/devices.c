// A default device for one thread. MLX has a single one for the whole process.
//
// So MLX is lent the thread's device for the length of each of that thread's calls, which hold the
// GIL. If Python code runs inside one, the next call from any thread ends the loan first.

#include "probe.h"

Py_ssize_t threads_with_a_device;

static _Thread_local PyObject **own_device;
// During a loan: where the thread keeps its device, and the one that the process had.
static PyObject **lender, *shared_device;

// Gives MLX this device, and returns the one that it had.
static PyObject *exchange(PyObject *device) {
    PyObject *earlier = call_unhooked(mlx_default_device, NULL, 0, NULL);
    PyObject *nothing = earlier ? call_unhooked(mlx_set_default_device, &device, 1, NULL) : NULL;
    if (!nothing) Py_CLEAR(earlier);
    Py_XDECREF(nothing);
    return earlier;
}

static int end_loan(void) {
    if (!lender) return 0;
    // The call may have chosen another, as `with mx.stream(...)` does.
    PyObject *chosen = exchange(shared_device);
    if (chosen) Py_SETREF(*lender, chosen);
    lender = NULL;
    Py_CLEAR(shared_device);
    return chosen ? 0 : -1;
}

int lend_device(void) {
    if (end_loan() < 0) return -1;
    if (!own_device) return 0;
    if (!(shared_device = exchange(*own_device))) return -1;
    lender = own_device;
    return 0;
}

PyObject *take_device_back(PyObject *result) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    int status = end_loan();
    if (!result) PyErr_Restore(type, error, trace);
    if (status < 0) Py_CLEAR(result);
    return result;
}

static PyObject *py_call_on_device(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *device, *function;
    if (!PyArg_ParseTuple(args, "OO", &device, &function)) return NULL;
    if (arm() < 0) return NULL;
    PyObject **outer = own_device;
    own_device = &device;
    Py_INCREF(device);
    threads_with_a_device++;
    PyObject *result = take_device_back(PyObject_CallNoArgs(function));
    threads_with_a_device--;
    Py_DECREF(device);
    own_device = outer;
    disarm();
    return result;
}

PyMethodDef device_functions[] = {
    {"call_on_device", py_call_on_device, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
