// The extension module. It links against CPython alone, and is told about MLX at run time.
// _probe.pyi says what each function does.

#include "probe.h"

PyTypeObject *PlainArray, *TrackedArray, *NumpyArray, *ManagedBuffer;
PyTypeObject *MlxFunction, *MlxBoundMethod, *MlxTransform;
PyObject *mlx_default_device, *mlx_set_default_device;

static PyObject *py_set_up(PyObject *Py_UNUSED(module), PyObject *args) {
    if (PlainArray) Py_RETURN_NONE;
    PyTypeObject *array;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!OOO", &PyType_Type, &array, &PyType_Type, &MlxFunction,
                          &PyType_Type, &MlxBoundMethod, &PyType_Type, &MlxTransform, &PyType_Type,
                          &NumpyArray, &thread_local_owners, &mlx_default_device,
                          &mlx_set_default_device)) {
        return NULL;
    }
    Py_INCREF(args);  // Keeps them all for good.
    if (!array->tp_as_buffer || !array->tp_as_buffer->bf_getbuffer || !PyType_IS_GC(array) ||
        !MlxTransform->tp_call || !MlxTransform->tp_traverse) {
        return PyErr_Format(PyExc_TypeError, "its arrays or transforms are laid out differently");
    }
    mlx_dealloc = array->tp_dealloc;
    mlx_getbuffer = array->tp_as_buffer->bf_getbuffer;
    PlainArray = TrackedArray = array;  // Until there is an `Array`.
    Py_RETURN_NONE;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pyarray._native._probe",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"set_up", py_set_up, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}},
};

static int fill(PyObject *module) {
    PyMethodDef *functions[] = {
        birth_functions, owner_functions, hook_functions, tracked_functions, holder_functions,
        heap_functions, overwrite_functions, thread_functions, usage_functions, watcher_functions,
        terminate_functions, device_functions, process_functions, NULL,
    };
    for (PyMethodDef **group = functions; *group; group++) {
        if (PyModule_AddFunctions(module, *group) < 0) return -1;
    }
    if (PyModule_AddType(module, &OwnerType) < 0 || PyModule_AddType(module, &FunctionType) < 0 ||
        PyModule_AddType(module, &MethodType) < 0 || PyModule_AddType(module, &LifeType) < 0 ||
        PyModule_AddType(module, &StackType) < 0) {
        return -1;
    }
    if (!(finished = owner_new()) || !(unowned = owner_new()) || !(strays = owner_new()) ||
        PyModule_AddObjectRef(module, "finished", (PyObject *)finished) < 0 ||
        PyModule_AddObjectRef(module, "unowned", (PyObject *)unowned) < 0) {
        return -1;
    }
    if (!(gc_module = PyImport_ImportModule("gc"))) return -1;
    PyObject *view = PyMemoryView_FromMemory("", 0, PyBUF_READ);
    if (!view) return -1;
    ManagedBuffer = Py_TYPE(((PyMemoryViewObject *)view)->mbuf);
    Py_DECREF(view);
    return 0;
}

PyMODINIT_FUNC PyInit__probe(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && fill(module) < 0) Py_CLEAR(module);
    return module;
}
