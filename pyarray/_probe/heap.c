// Finding objects through the collector's lists.

#include "probe.h"

PyObject *gc_module;

PyObject *collected(int generation) {
    if (generation == EVERY_GENERATION) return PyObject_CallMethod(gc_module, "get_objects", NULL);
    return PyObject_CallMethod(gc_module, "get_objects", "i", generation);
}

// Whether `gc.freeze()` may be hiding an array or its holder. MLX's class is older than any array.
bool is_frozen(PyObject *everything) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(everything); i++) {
        if (PyList_GET_ITEM(everything, i) == (PyObject *)PlainArray) return false;
    }
    return true;
}

static int append_if_instance(PyObject *found, PyObject *object, PyObject *classes) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(classes); i++) {
        PyTypeObject *wanted = (PyTypeObject *)PyTuple_GET_ITEM(classes, i);
        // A class and its subclasses share a metaclass here, which rules out most objects at once.
        if (Py_TYPE(Py_TYPE(object)) == Py_TYPE(wanted) && PyObject_TypeCheck(object, wanted)) {
            return wanted != PlainArray || is_array(object) ? PyList_Append(found, object) : 0;
        }
    }
    return 0;
}

// Frozen objects are looked for from wherever they may hang.
static int append_reachable(PyObject *found, PyObject *listed, PyObject *classes) {
    Search search;
    int status = search_begin(&search, ANYWHERE, NULL);
    if (!status) status = search_add_root(&search, listed);
    if (!status) status = search_add_root(&search, PyImport_GetModuleDict());
    for (PyThreadState *at = first_thread(); at && !status; at = PyThreadState_Next(at)) {
        status = search_add_frames(&search, at);
    }
    if (!status) status = search_run(&search, PY_SSIZE_T_MAX);
    for (Py_ssize_t i = 0; !status && i < search.size; i++) {
        status = append_if_instance(found, search.nodes[i].object, classes);
    }
    search_end(&search);
    return status;
}

static PyObject *py_instances(PyObject *Py_UNUSED(module), PyObject *classes) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(classes); i++) {
        if (!PyType_Check(PyTuple_GET_ITEM(classes, i))) {
            return PyErr_Format(PyExc_TypeError, "Expected classes.");
        }
    }
    int collecting = PyGC_Disable();
    PyObject *listed = collected(EVERY_GENERATION), *found = listed ? PyList_New(0) : NULL;
    bool frozen = found && is_frozen(listed);
    if (frozen && append_reachable(found, listed, classes) < 0) Py_CLEAR(found);
    for (Py_ssize_t i = 0; found && !frozen && i < PyList_GET_SIZE(listed); i++) {
        if (append_if_instance(found, PyList_GET_ITEM(listed, i), classes) < 0) Py_CLEAR(found);
    }
    Py_XDECREF(listed);
    if (collecting) PyGC_Enable();
    return found;
}

static PyObject *py_all_but_tuples(PyObject *Py_UNUSED(module), PyObject *args) {
    int generation;
    if (!PyArg_ParseTuple(args, "i", &generation)) return NULL;
    int collecting = PyGC_Disable();
    PyObject *listed = collected(generation), *found = listed ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; found && i < PyList_GET_SIZE(listed); i++) {
        PyObject *object = PyList_GET_ITEM(listed, i);
        if (!PyTuple_CheckExact(object) && PyList_Append(found, object) < 0) Py_CLEAR(found);
    }
    Py_XDECREF(listed);
    if (collecting) PyGC_Enable();
    return found;
}

static int is_among(PyObject *object, void *objects) { return map_get(objects, object) != NULL; }

static int put_all(Map *map, PyObject *list) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        if (map_put(map, PyList_GET_ITEM(list, i), list) < 0) return -1;
    }
    return 0;
}

static PyObject *py_containers_of(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects, *others, *listed = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &objects, &PyList_Type, &others)) return NULL;
    int collecting = PyGC_Disable();
    Map wanted = {0}, ignored = {0};
    bool is_ready = !put_all(&wanted, objects) && !put_all(&ignored, others);
    if (is_ready) listed = collected(EVERY_GENERATION);
    PyObject *found = !listed ? NULL : is_frozen(listed) ? Py_NewRef(Py_None) : PyList_New(0);
    for (Py_ssize_t i = 0; found && found != Py_None && i < PyList_GET_SIZE(listed); i++) {
        PyObject *holder = PyList_GET_ITEM(listed, i);
        if (holder == objects || map_get(&ignored, holder)) continue;
        if (!Py_TYPE(holder)->tp_traverse(holder, is_among, &wanted)) continue;
        if (!PyList_CheckExact(holder) && !PyDict_CheckExact(holder)) {
            Py_SETREF(found, Py_NewRef(Py_None));
        } else if (PyList_Append(found, holder) < 0) {
            Py_CLEAR(found);
        }
    }
    map_clear(&wanted);
    map_clear(&ignored);
    Py_XDECREF(listed);
    if (collecting) PyGC_Enable();
    return found;
}

PyMethodDef heap_functions[] = {
    {"instances", py_instances, METH_VARARGS, NULL},
    {"containers_of", py_containers_of, METH_VARARGS, NULL},
    {"all_but_tuples", py_all_but_tuples, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
