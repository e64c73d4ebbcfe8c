// How the probe tells the model of evaluation, which is compiled later, where arrays are made.
#pragma once

#include <Python.h>

typedef enum { ORIGIN_PLAIN, ORIGIN_GRADIENT } OriginKind;

// With no array, it forgets them all.
typedef void (*OriginHook)(PyObject *array, PyObject *stack, OriginKind kind);

#define ORIGIN_CAPSULE "pyarray.origin"
