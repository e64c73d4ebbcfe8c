// The extension module. It links against CPython alone, and is told about MLX at run time.
// _probe.pyi says what each function does.

#include "probe.h"

#include <pthread.h>

PyTypeObject *PlainArray, *TrackedArray, *MlxFunction, *MlxBoundMethod, *MlxTransform;
PyObject *mlx_default_device, *mlx_set_default_device, *mlx_random;

int as_array(PyObject *object, void *result) {
    *(PyObject **)result = object;
    if (is_array(object)) return 1;
    PyErr_Format(PyExc_TypeError, "This %s is no MLX array, or its __init__ has not run.",
                 Py_TYPE(object)->tp_name);
    return 0;
}

static PyObject *py_is_array(PyObject *Py_UNUSED(module), PyObject *object) {
    return PyBool_FromLong(is_array(object));
}

static PyObject *py_set_up(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *names[] = {
        "array", "function", "bound_method", "transform", "default_device", "set_default_device",
        "random", "built", "unbuilt", NULL,
    };
    if (PlainArray) Py_RETURN_NONE;
    PyTypeObject *array;
    PyObject *built, *unbuilt;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "$O!O!O!O!OOOOO", names, &PyType_Type, &array,
                                     &PyType_Type, &MlxFunction, &PyType_Type, &MlxBoundMethod,
                                     &PyType_Type, &MlxTransform, &mlx_default_device,
                                     &mlx_set_default_device, &mlx_random, &built,
                                     &unbuilt)) {
        return NULL;
    }
    PyObject *kept = PyTuple_Pack(7, array, MlxFunction, MlxBoundMethod, MlxTransform,
                                  mlx_default_device, mlx_set_default_device, mlx_random);
    if (!kept) return NULL;  // Or else it keeps them for good.
    if (!array->tp_as_buffer || !array->tp_as_buffer->bf_getbuffer || !PyType_IS_GC(array) ||
        array->tp_basicsize < (Py_ssize_t)sizeof(Instance) || !MlxTransform->tp_call ||
        !MlxTransform->tp_traverse || !is_built(built) || is_built(unbuilt)) {
        return PyErr_Format(PyExc_TypeError, "its arrays or transforms are laid out differently");
    }
    mlx_dealloc = array->tp_dealloc;
    mlx_getbuffer = array->tp_as_buffer->bf_getbuffer;
    PlainArray = TrackedArray = array;  // Until there is an `Array`.
    Py_RETURN_NONE;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pyarray._probe._probe",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"set_up", WITH_KEYWORDS(py_set_up), NULL},
        {"is_array", py_is_array, METH_O, NULL},
        {NULL, NULL, 0, NULL},
    },
};

static int fill(PyObject *module) {
    PyMethodDef *functions[] = {
        birth_functions, owner_functions, hook_functions, tracked_functions, holder_functions,
        heap_functions, overwrite_functions, thread_functions, usage_functions, watcher_functions,
        terminate_functions, device_functions, process_functions, evaluation_functions,
        failure_functions, stack_functions, NULL,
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
    pthread_atfork(NULL, NULL, forget_other_threads);
    return learn_python_classes();
}

PyMODINIT_FUNC PyInit__probe(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && fill(module) < 0) Py_CLEAR(module);
    return module;
}
