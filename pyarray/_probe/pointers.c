// Which holders may point into an array's buffer.
//
// Any C code can take an array's buffer and keep the raw pointer, as `cffi.from_buffer` does, and
// nothing on its object shows that. So a holder is harmless only if its kind is known to be.

#include "probe.h"

// The interpreter's own containers, code and iterators. A name that ends in `*` is a prefix.
static const char *const HARMLESS[] = {
    "object", "type", "module", "list", "tuple", "dict", "frozendict", "set", "frozenset", "slice",
    "cell", "function", "method", "builtin_function_or_method", "method-wrapper", "property",
    "staticmethod", "classmethod", "super", "frame", "traceback", "generator", "coroutine",
    "async_generator*", "enumerate", "filter", "map", "reversed", "zip", "iterator",
    "callable_iterator", "dict_*", "odict_*", "hamt*", "collections.*", "functools.*",
    "itertools.*", "operator.*", "types.*", "_asyncio.*", "_contextvars.*", "_queue.*",
    "_thread.*", NULL,
};

static bool is_listed(const char *name) {
    for (const char *const *known = HARMLESS; *known; known++) {
        size_t length = strcspn(*known, "*");
        if (!strncmp(name, *known, length) && ((*known)[length] || !name[length])) return true;
    }
    return false;
}

static traverseproc python_traverse;  // Every `class` statement gives its class the same one.

int learn_python_classes(void) {
    PyObject *sample = PyObject_CallFunction((PyObject *)&PyType_Type, "s()N", "", PyDict_New());
    if (!sample) return -1;
    python_traverse = ((PyTypeObject *)sample)->tp_traverse;
    Py_DECREF(sample);
    return 0;
}

// The class that C code defines, under any that Python code has derived from it.
static PyTypeObject *native_base(PyTypeObject *type) {
    while (type->tp_traverse == python_traverse) type = type->tp_base;
    return type;
}

bool may_point_into_arrays(PyObject *holder) {
    if (PyList_CheckExact(holder) || PyDict_CheckExact(holder)) return false;
    if (PyExceptionInstance_Check(holder) || is_array(holder)) return false;
    PyTypeObject *type = native_base(Py_TYPE(holder));
    return type != MlxTransform && type != MlxBoundMethod && !is_listed(type->tp_name);
}

// NumPy's `ndarray`, if the object is one. It is known by name, since pyarray does not import it.
PyTypeObject *numpy_class_of(PyObject *object) {
    PyBufferProcs *buffer = Py_TYPE(object)->tp_as_buffer;
    if (!buffer || !buffer->bf_getbuffer) return NULL;
    for (PyTypeObject *type = Py_TYPE(object); type; type = type->tp_base) {
        if (type->tp_traverse != python_traverse && !strcmp(type->tp_name, "numpy.ndarray")) {
            return type;
        }
    }
    return NULL;
}
