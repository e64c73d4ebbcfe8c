// The functions of offloading that Python calls. interface.py says what each does.
#pragma once

#include <Python.h>
#include <fcntl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "../arguments.h"
#include "adopting.h"
#include "binding.h"
#include "exporting.h"
#include "forecast.h"

namespace offload::functions {

inline PyObject *set_offloading(Arguments arguments) {
    int active;
    const char *folder = nullptr;
    arguments.parse("p|y", {"active", "spill_folder", nullptr}, &active, &folder);
    is_active = active;
    if (folder) spill_folder = folder;
    Py_RETURN_NONE;
}

inline PyObject *make_stubs(Arguments arguments) {
    PyObject *list, *offsets;
    int descriptor;
    const char *name;
    arguments.parse("OO!iy", {"arrays", "offsets", "descriptor", "name", nullptr}, &list,
                    &PyList_Type, &offsets, &descriptor, &name);
    int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (own < 0) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, name);
    auto file = std::make_shared<File>(own, name);
    Arrays arrays = arrays_in(list);
    for (size_t i = 0; i < arrays.size(); i++) {
        const mx::array &array = *arrays[i];
        size_t offset = PyLong_AsSize_t(PyList_GetItem(offsets, i));
        if (PyErr_Occurred()) return nullptr;
        make_stub(array, Weight::in_files({{file, offset, array.nbytes()}}, array));
    }
    Py_RETURN_NONE;
}

inline PyObject *offloaded(Arguments) {
    return record({{"is_active", PyBool_FromLong(is_active)},
                   {"weights_bytes", PyLong_FromLongLong(all_bytes)},
                   {"read_bytes", PyLong_FromLongLong(read_bytes)},
                   {"spilled_bytes", PyLong_FromLongLong(spilled_bytes)}});
}

inline PyObject *are_stubs(Arguments arguments) {
    PyObject *list;
    arguments.parse("O", {"arrays", nullptr}, &list);
    return list_of(arrays_in(list), [](const mx::array *array) {
        const Weight *weight = weight_of(*array);
        return PyBool_FromLong(weight && weight->tensor->bytes >= SMALL_BYTES);
    });
}

inline PyObject *check_stubs(Arguments arguments) {
    PyObject *list;
    arguments.parse("O", {"arrays", nullptr}, &list);
    Extents extents;
    for (const mx::array *array : arrays_in(list)) {
        const Weight *weight = weight_of(*array);
        if (!weight || weight->kept()) continue;
        extents.insert(extents.end(), weight->tensor->extents.begin(),
                       weight->tensor->extents.end());
    }
    check_files(extents);
    Py_RETURN_NONE;
}

inline PyObject *failed_reads(Arguments) {
    auto [count, message] = Results::failures();
    return Py_BuildValue("LN", (long long)count, PyUnicode_DecodeFSDefault(message.c_str()));
}

inline PyObject *withdraw_failed(Arguments) {
    Results::withdraw_failed();
    Py_RETURN_NONE;
}

inline PyObject *stand_in(Arguments arguments) {
    PyObject *object;
    arguments.parse("O!", {"stub", nullptr}, array_type, &object);
    const mx::array &stub = unwrap(object);
    const Weight *weight = weight_of(stub);
    if (!weight) return Py_NewRef(object);
    Placement same = weight->placement.from(weight->placement.offset);
    auto alias = std::make_shared<Alias>(mx::default_stream(mx::Device::cpu), stub.shape(), same);
    return wrap(mx::array(stub.shape(), stub.dtype(), alias, {stub}));
}

inline PyObject *fold_held(Arguments arguments) {
    PyObject *outline, *roots;
    arguments.parse("O!O", {"outline", "roots", nullptr}, &PyDict_Type, &outline, &roots);
    auto ready = offload::fold_held(outline_in(outline), arrays_in(roots));
    return ready ? list_of(*ready, wrap) : Py_NewRef(Py_None);
}

inline PyObject *twins_of(Arguments arguments) {
    PyObject *object;
    arguments.parse("O!", {"array", nullptr}, array_type, &object);
    const mx::array &array = unwrap(object);
    bool is_done = !is_pending(array) || weight_of(array);
    return list_of(is_done ? Handles() : again(array, array.inputs()), wrap);
}

inline PyObject *adopt(Arguments arguments) {
    PyObject *object, *list;
    arguments.parse("O!O", {"array", "values", nullptr}, array_type, &object, &list);
    Handles values;
    for (const mx::array *value : arrays_in(list)) values.push_back(*value);
    offload::adopt(unwrap(object), values);
    Py_RETURN_NONE;
}

inline PyObject *bind_kept(Arguments arguments) {
    PyObject *outline, *roots;
    arguments.parse("O!O", {"outline", "roots", nullptr}, &PyDict_Type, &outline, &roots);
    return PyBool_FromLong(offload::bind_kept(outline_in(outline), arrays_in(roots)));
}

inline PyObject *narrow(Arguments arguments) {
    PyObject *list;
    arguments.parse("O", {"roots", nullptr}, &list);
    Arrays roots = arrays_in(list);
    Binding(roots).narrow_only();
    Py_RETURN_NONE;
}

inline PyObject *bind(Arguments arguments) {
    PyObject *list;
    long long budget;
    int may_go_over;
    arguments.parse("OLp", {"roots", "budget", "may_go_over", nullptr}, &list, &budget,
                    &may_go_over);
    Arrays roots = arrays_in(list);
    int64_t needed = expose_roots(roots, budget, may_go_over);
    if (!needed) Binding(roots).run(budget);
    return PyLong_FromLongLong(needed);
}

inline PyObject *evict_to(Arguments arguments) {
    long long limit;
    arguments.parse("L", {"limit", nullptr}, &limit);
    Keeping({}).make_room(limit, {});
    Py_RETURN_NONE;
}

inline PyObject *with_constants(Arguments arguments) {
    PyObject *list;
    int to_file;
    arguments.parse("Op", {"results", "to_file", nullptr}, &list, &to_file);
    return list_of(offload::with_constants(arrays_in(list), to_file), wrap);
}

inline Forecast &loaded = *new Forecast;

inline PyObject *note_loaded(Arguments arguments) {
    PyObject *list;
    arguments.parse("O", {"arrays", nullptr}, &list);
    for (const mx::array *array : arrays_in(list)) loaded.note(*array);
    loaded.forget_dead();
    Py_RETURN_NONE;
}

inline PyObject *forget_loaded(Arguments arguments) {
    PyObject *list = nullptr;
    arguments.parse("|O", {"arrays", nullptr}, &list);
    if (!list) loaded = {};
    for (const mx::array *array : list ? arrays_in(list) : Arrays()) loaded.forget(*array);
    Py_RETURN_NONE;
}

inline PyObject *resident_weights(Arguments) {
    return PyLong_FromLongLong(loaded.resident_bytes());
}

inline PyObject *key_of_weights(Arguments arguments) {
    PyObject *outline;
    arguments.parse("O!", {"outline", nullptr}, &PyDict_Type, &outline);
    return PyLong_FromUnsignedLongLong(loaded.key_of(outline_in(outline)));
}

inline PyObject *forecast(Arguments arguments) {
    PyObject *outline, *roots;
    arguments.parse("O!O", {"outline", "roots", nullptr}, &PyDict_Type, &outline, &roots);
    Needs needs = loaded.of(outline_in(outline), arrays_in(roots));
    bool has_work = !needs.work.roots.empty();
    return record({{"work", has_work ? dict_of(std::move(needs.work)) : Py_NewRef(Py_None)},
                   {"weights", PyLong_FromLongLong(needs.weights)},
                   {"converting", PyLong_FromLongLong(needs.converting)},
                   {"dense", PyLong_FromLongLong(needs.dense)},
                   {"dense_reads", PyLong_FromLongLong(needs.dense_reads)},
                   {"fresh", PyLong_FromLongLong(needs.fresh)},
                   {"tables", PyLong_FromLongLong(needs.tables)},
                   {"rows", PyLong_FromLongLong(needs.rows)},
                   {"together", PyLong_FromLongLong(needs.together)},
                   {"tables_together", PyLong_FromLongLong(needs.tables_together)},
                   {"has_experts", PyBool_FromLong(needs.has_experts)},
                   {"arithmetic", PyFloat_FromDouble(needs.arithmetic)}});
}

}  // namespace offload::functions
