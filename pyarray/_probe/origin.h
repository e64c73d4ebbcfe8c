// How the probe tells the model of evaluation, which is compiled later, where arrays are made.
#pragma once

#include <Python.h>
#include <stdbool.h>

typedef enum {
    ORIGIN_PLAIN,
    ORIGIN_LOADED,    // From a file.
    ORIGIN_GRADIENT,  // The result of `grad`, whose line stands for much work.
    ORIGIN_COMPILED,  // The same for `compile`, outside any module.
    ORIGIN_COMPILED_IN_MODULE,
    ORIGIN_TRACED,  // Made as `compile` traces. Each replay makes a node with its primitive.
    ORIGIN_TRACED_GRADIENT,
} OriginKind;

// Returns false for an array that a compiled function only passed on, in a new Python object. With
// no array, it forgets them all.
typedef bool (*OriginHook)(PyObject *array, PyObject *stack, OriginKind kind);

#define ORIGIN_CAPSULE "pyarray.origin"
