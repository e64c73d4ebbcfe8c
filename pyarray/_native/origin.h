// How the probe tells the model of evaluation, which is compiled later, where arrays are made.
#pragma once

#include <Python.h>

typedef enum {
    ORIGIN_PLAIN,
    ORIGIN_TRANSFORM,  // The result of one, whose line stands for much work.
    ORIGIN_TRACED,     // Made as `compile` traces. Each replay makes a node with its primitive.
    ORIGIN_TRACED_TRANSFORM,
} OriginKind;

// With no array, it forgets them all.
typedef void (*OriginHook)(PyObject *array, PyObject *stack, OriginKind kind);

#define ORIGIN_CAPSULE "pyarray.origin"
