// Arrays and outlines, as they come from Python and go back to it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <utility>

#include "bound.h"
#include "calls.h"
#include "fit/stages.h"
#include "reader.h"

inline PyTypeObject *array_type;

inline Arrays arrays_in(PyObject *list) {
    if (!PyList_Check(list)) throw std::invalid_argument("not a list");
    Arrays arrays;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!is_array_of(array_type, item)) throw std::invalid_argument("not an array");
        arrays.push_back(&unwrap(item));
    }
    return arrays;
}

// A new Python object for the node. This can run any Python code.
inline PyObject *wrap(const mx::array &array) {
    PyObject *object = PyObject_CallFunction(reinterpret_cast<PyObject *>(array_type), "i", 0);
    if (object) const_cast<mx::array &>(unwrap(object)).overwrite_descriptor(array);
    return object;
}

inline const Outline &outline_in(PyObject *dict) {
    return content_of<Outline>(PyDict_GetItemString(dict, "lists"));
}

inline PyObject *dict_of(Outline outline) {
    std::optional<int64_t> most = bound::of(outline);
    bool needs_stages = outline.has_reads || outline.row_bytes > MOST_ROW_BYTES_IN_A_STAGE;
    return record({{"nodes", PyLong_FromSize_t(outline.nodes.size())},
                   {"pending_bytes", PyLong_FromLongLong(outline.pending_bytes)},
                   {"form", PyLong_FromUnsignedLongLong(form_of(outline))},
                   {"bound", most ? PyLong_FromLongLong(*most) : Py_NewRef(Py_None)},
                   {"has_products", PyBool_FromLong(outline.has_products)},
                   {"has_weights", PyBool_FromLong(outline.has_weights)},
                   {"lacks_weights", PyBool_FromLong(outline.lacks_weights)},
                   {"needs_stages", PyBool_FromLong(needs_stages)},
                   {"lists", capsule_of(std::move(outline))}});
}
