// What holders hold: nothing through modules, classes or globals. No user code runs here.

#include "probe.h"

// How many references each of the two searches in `decide` looks at in its first turn.
enum { FIRST_TURN = 64 };

static int append(PyObject *object, void *list) { return PyList_Append(list, object); }

static PyObject *py_held_by(PyObject *Py_UNUSED(module), PyObject *holder) {
    int collecting = PyGC_Disable();
    PyObject *held = PyList_New(0), *temporaries = PyList_New(0);
    if (held && (!temporaries || each_held(holder, temporaries, append, held))) Py_CLEAR(held);
    Py_XDECREF(temporaries);
    if (collecting) PyGC_Enable();
    return held;
}

static PyObject *py_is_globals(PyObject *Py_UNUSED(module), PyObject *object) {
    return PyBool_FromLong(is_globals(object));
}

static PyObject *py_arrays_under(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *roots, *arrays = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &roots)) return NULL;
    int collecting = PyGC_Disable();
    Search search;
    if (!search_begin(&search, HELD, NULL) && !search_add_root(&search, roots) &&
        !search_run(&search, PY_SSIZE_T_MAX)) {
        arrays = PyList_New(0);
    }
    for (Py_ssize_t i = 0; arrays && i < search.size; i++) {
        PyObject *object = search.nodes[i].object;
        if (is_array(object) && PyList_Append(arrays, object) < 0) Py_CLEAR(arrays);
    }
    search_end(&search);
    if (collecting) PyGC_Enable();
    return arrays;
}

static int begin_private(Search *search, PyObject *arrays, PyObject *roots) {
    if (search_begin(search, PRIVATE, arrays) < 0 || search_exclude(search, roots) < 0) return -1;
    if (search_add_root(search, arrays) < 0) return -1;
    return search_add_frames(search, PyThreadState_Get());
}

// Walks from the roots until every array is known to be held or not. An array is not held if the
// walk ends without it, or sooner if it proves private. With `roots` excluded from that proof, no
// root is private, and so neither is anything that a root reaches.
static int decide(Search *held, Search *private, PyObject *arrays, PyObject *roots) {
    if (search_begin(held, HELD, arrays) < 0 || search_add_root(held, roots) < 0) return -1;
    int more = search_run(held, FIRST_TURN);
    if (more > 0 && begin_private(private, arrays, roots) < 0) return -1;
    for (Py_ssize_t work = FIRST_TURN; more > 0; work *= 2) {
        if (search_run(private, work) < 0) return -1;
        bool decided = true;
        for (Py_ssize_t i = 0; decided && i < held->targets; i++) {
            decided = held->nodes[i].met || is_accounted_for(&private->nodes[i]);
        }
        if (decided) return 0;
        more = search_run(held, 2 * work);
    }
    return more;
}

static PyObject *py_not_under(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays, *roots, *loose = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &arrays, &PyList_Type, &roots)) return NULL;
    if (!PyList_GET_SIZE(arrays) || !PyList_GET_SIZE(roots)) return PySequence_List(arrays);
    int collecting = PyGC_Disable();
    Search held, private = {.mode = PRIVATE};
    if (!decide(&held, &private, arrays, roots)) loose = PyList_New(0);
    for (Py_ssize_t i = 0; loose && i < held.targets; i++) {
        if (!held.nodes[i].met && PyList_Append(loose, held.nodes[i].object) < 0) Py_CLEAR(loose);
    }
    search_end(&held);
    search_end(&private);
    if (collecting) PyGC_Enable();
    return loose;
}

static PyObject *py_is_temporary(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arguments;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &arguments, &index)) return NULL;
    PyObject *argument = PyTuple_GetItem(arguments, index);
    return argument ? PyBool_FromLong(Py_REFCNT(argument) == 1) : NULL;
}

PyMethodDef holder_functions[] = {
    {"held_by", py_held_by, METH_O, NULL},
    {"is_globals", py_is_globals, METH_O, NULL},
    {"arrays_under", py_arrays_under, METH_VARARGS, NULL},
    {"not_under", py_not_under, METH_VARARGS, NULL},
    {"is_temporary", py_is_temporary, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
