// The wrappers behind `Array`'s methods and `pyarray.core`: a freed argument raises, and the
// arrays in the result are tracked.

#include "probe.h"

#include <stddef.h>

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *wrapped, *attributes, *weak_references;
} Function;

static PyObject *freed_classes, *refuse;

// Returns -1, with the callback's error, if the tree has a freed array.
static int refuse_freed(PyObject *tree) {
    PyTypeObject *type = Py_TYPE(tree);
    if (type == TrackedArray || type == PlainArray) return 0;
    if (Py_TYPE(type) == Py_TYPE(PlainArray)) {
        int is_freed = PyDict_Contains(freed_classes, (PyObject *)type);
        if (is_freed > 0) Py_XDECREF(PyObject_CallOneArg(refuse, tree));
        return is_freed ? -1 : 0;
    }
    if (type != &PyList_Type && type != &PyTuple_Type && type != &PyDict_Type) return 0;
    if (Py_EnterRecursiveCall(" while looking for freed arrays")) return -1;
    int status = 0;
    if (type == &PyDict_Type) {
        PyObject *value;
        for (Py_ssize_t place = 0; !status && PyDict_Next(tree, &place, NULL, &value);) {
            status = refuse_freed(value);
        }
    } else {
        for (Py_ssize_t i = 0; !status && i < Py_SIZE(tree); i++) {
            status = refuse_freed(PySequence_Fast_GET_ITEM(tree, i));
        }
    }
    Py_LeaveRecursiveCall();
    return status;
}

static int adopt_new(PyObject *array) { return adopt(array, true); }

static PyObject *function_call(PyObject *self, PyObject *const *args, size_t flags,
                               PyObject *names) {
    Py_ssize_t count = PyVectorcall_NARGS(flags) + (names ? PyTuple_GET_SIZE(names) : 0);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (refuse_freed(args[i]) < 0) return NULL;
    }
    // As in `on_read`, this reference tells other threads that the array is in use.
    PyObject *first = count ? Py_NewRef(args[0]) : NULL;
    PyObject *result = PyObject_Vectorcall(((Function *)self)->wrapped, args, flags, names);
    Py_XDECREF(first);
    if (!result) return NULL;
    if (Py_IS_TYPE(result, PlainArray)) {
        if (adopt(result, Py_REFCNT(result) == 1) < 0) Py_CLEAR(result);
    } else if (Py_IS_TYPE(result, MlxFunction) || Py_IS_TYPE(result, MlxTransform)) {
        Py_SETREF(result, PyObject_CallOneArg((PyObject *)&FunctionType, result));
    } else if (each_new_array(result, adopt_new) < 0) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *function_create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *wrapped;
    if (!PyArg_ParseTuple(args, "O", &wrapped)) return NULL;
    Function *function = (Function *)type->tp_alloc(type, 0);
    if (function) {
        function->call = function_call;
        function->wrapped = Py_NewRef(wrapped);
    }
    return (PyObject *)function;
}

static int function_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Function *)self)->wrapped);
    Py_VISIT(((Function *)self)->attributes);
    return 0;
}

static void function_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs(self);
    Py_XDECREF(((Function *)self)->wrapped);
    Py_XDECREF(((Function *)self)->attributes);
    Py_TYPE(self)->tp_free(self);
}

// What it has not been given, as by `functools.wraps`, comes from the function that it wraps.
static PyObject *function_getattr(PyObject *self, PyObject *name) {
    PyObject *wrapped = ((Function *)self)->wrapped, *value = PyObject_GenericGetAttr(self, name);
    if (value == Py_None && !PyUnicode_CompareWithASCIIString(name, "__doc__")) {
        Py_DECREF(value);  // That was this class's.
    } else if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) {
        return value;
    }
    PyErr_Clear();
    if (!PyUnicode_CompareWithASCIIString(name, "__wrapped__")) return Py_NewRef(wrapped);
    return PyObject_GetAttr(wrapped, name);
}

static PyObject *function_repr(PyObject *self) {
    return PyObject_Repr(((Function *)self)->wrapped);
}

static PyObject *function_reduce(PyObject *self, PyObject *Py_UNUSED(none)) {
    return PyObject_GetAttrString(self, "__name__");
}

// Like MLX's functions, this does not become a method when it is stored on a class.
static PyObject *function_get(PyObject *self, PyObject *Py_UNUSED(instance),
                              PyObject *Py_UNUSED(type)) {
    return Py_NewRef(self);
}

static PyObject *method_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._probe._probe.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Function, call),
    .tp_dictoffset = offsetof(Function, attributes),
    .tp_weaklistoffset = offsetof(Function, weak_references),
    .tp_new = function_create,
    .tp_dealloc = function_dealloc,
    .tp_traverse = function_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_getattro = function_getattr,
    .tp_repr = function_repr,
    .tp_descr_get = function_get,
    .tp_getset = (PyGetSetDef[]){
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
        {NULL, NULL, NULL, NULL, NULL},
    },
    .tp_methods = (PyMethodDef[]){
        {"__reduce__", function_reduce, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    },
};

PyTypeObject MethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyarray._probe._probe.Method",
    .tp_base = &FunctionType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_descr_get = method_get,
};

static void tracked_dealloc(PyObject *array) { forget_and_destroy(array); }

static PyObject *py_set_up_tracking(PyObject *Py_UNUSED(module), PyObject *args,
                                    PyObject *kwargs) {
    static char *names[] = {"array", "freed_classes", "refuse", NULL};
    PyTypeObject *type;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "$O!O!O", names, &PyType_Type, &type,
                                     &PyDict_Type, &freed_classes, &refuse)) {
        return NULL;
    }
    Py_INCREF(kwargs);  // Keeps them all for good.
    if (type->tp_base != PlainArray || type->tp_basicsize != PlainArray->tp_basicsize ||
        type->tp_dictoffset || (type->tp_flags & Py_TPFLAGS_MANAGED_DICT)) {
        return PyErr_Format(PyExc_TypeError, "%R is not laid out as MLX's array is", type);
    }
    type->tp_dealloc = tracked_dealloc;
    type->tp_as_buffer->bf_getbuffer = on_getbuffer;
    TrackedArray = type;
    Py_RETURN_NONE;
}

static PyObject *py_refuse_freed(PyObject *Py_UNUSED(module), PyObject *tree) {
    return refuse_freed(tree) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef tracked_functions[] = {
    {"set_up_tracking", WITH_KEYWORDS(py_set_up_tracking), NULL},
    {"refuse_freed", py_refuse_freed, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
