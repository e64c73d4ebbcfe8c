// How the probe tells the model of evaluation, which is compiled later, where arrays are made.
#pragma once

#include <Python.h>

typedef enum {
    ORIGIN_PLAIN,
    ORIGIN_GRADIENT,   // The result of `grad`, whose line stands for much work.
    ORIGIN_COMPILED,   // The same for `compile`, outside any module.
    ORIGIN_TRACED,     // Made as `compile` traces. Each replay makes a node with its primitive.
    ORIGIN_TRACED_GRADIENT,
} OriginKind;

// With no array, it forgets them all.
typedef void (*OriginHook)(PyObject *array, PyObject *stack, OriginKind kind);

#define ORIGIN_CAPSULE "pyarray.origin"
