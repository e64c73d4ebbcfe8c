// How nanobind lays out an instance, and the one test of what an array is. The probe and the model
// of evaluation share it, and module.c checks it against the installed MLX.
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    PyObject_HEAD
    int32_t offset;  // Of its C++ object.
    uint8_t flags;
} Instance;

enum { INSTANCE_STATE = 3, INSTANCE_READY = 2 };

static inline bool is_built(PyObject *instance) {
    return (((Instance *)instance)->flags & INSTANCE_STATE) == INSTANCE_READY;
}

// An instance of a subclass is an array. One whose `__init__` never reached MLX's is not: it has
// no C++ object to read.
static inline bool is_array_of(PyTypeObject *mlx_array, PyObject *object) {
    // Subclasses share nanobind's metaclass, which rules out most objects at once.
    return Py_TYPE((PyObject *)Py_TYPE(object)) == Py_TYPE((PyObject *)mlx_array) &&
           PyObject_TypeCheck(object, mlx_array) && is_built(object);
}
