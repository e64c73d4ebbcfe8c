// Calls from Python: their arguments and results go by name, and no C++ exception reaches Python.
#pragma once

#include <Python.h>

#include <exception>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <typeinfo>
#include <utility>

// Thrown once Python's error is set.
struct PythonError {};

// A weight could not be read or spilled. Python sets the class that it is raised as.
struct WeightError : std::runtime_error {
    using runtime_error::runtime_error;
    static inline PyObject *type;
};

inline void without_gil(auto work) {
    std::exception_ptr failure;
    PyThreadState *thread = PyEval_SaveThread();
    try {
        work();
    } catch (const std::exception &) {
        failure = std::current_exception();
    }
    PyEval_RestoreThread(thread);
    if (failure) std::rethrow_exception(failure);
}

inline void with_gil(auto work) {
    PyGILState_STATE state = PyGILState_Ensure();
    try {
        work();
    } catch (const std::exception &) {
        PyGILState_Release(state);
        throw;
    }
    PyGILState_Release(state);
}

struct Arguments {
    PyObject *positional, *named;

    // As `PyArg_ParseTupleAndKeywords` does. `names` ends in null.
    template <class... Places>
    void parse(const char *format, std::initializer_list<const char *> names, Places... places) {
        char **list = const_cast<char **>(names.begin());
        if (!PyArg_ParseTupleAndKeywords(positional, named, format, list, places...)) {
            throw PythonError{};
        }
    }
};

template <PyObject *(*function)(Arguments)>
PyMethodDef method(const char *name) {
    auto guarded = +[](PyObject *, PyObject *args, PyObject *kwargs) -> PyObject * {
        try {
            return function({args, kwargs});
        } catch (const PythonError &) {
        } catch (const WeightError &error) {
            PyErr_Format(WeightError::type, "%s", error.what());
        } catch (const std::bad_alloc &) {
            PyErr_NoMemory();
        } catch (const std::invalid_argument &error) {  // As MLX's own functions do.
            PyErr_SetString(PyExc_ValueError, error.what());
        } catch (const std::exception &error) {
            PyErr_SetString(PyExc_RuntimeError, error.what());
        }
        return nullptr;
    };
    auto untyped = reinterpret_cast<void (*)()>(guarded);
    return {name, reinterpret_cast<PyCFunction>(untyped), METH_VARARGS | METH_KEYWORDS, nullptr};
}

// The value that a capsule from `capsule_of` owns.
template <class T>
T &content_of(PyObject *capsule) {
    void *content = PyCapsule_GetPointer(capsule, typeid(T).name());
    if (!content) throw PythonError{};
    return *static_cast<T *>(content);
}

template <class T>
PyObject *capsule_of(T value) {
    auto destroy = [](PyObject *capsule) { delete &content_of<T>(capsule); };
    return PyCapsule_New(new T(std::move(value)), typeid(T).name(), destroy);
}

// A dict of these fields. It takes over their values, of which any may be null after an error.
inline PyObject *record(std::initializer_list<std::pair<const char *, PyObject *>> fields) {
    PyObject *dict = PyDict_New();
    for (auto [name, value] : fields) {
        if (dict && (!value || PyDict_SetItemString(dict, name, value) < 0)) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

// A list of what `make` returns for each item.
template <class Items, class Make>
PyObject *list_of(const Items &items, Make make) {
    PyObject *list = PyList_New(0);
    for (auto item = items.begin(); list && item != items.end(); ++item) {
        PyObject *made = make(*item);
        if (!made || PyList_Append(list, made) < 0) Py_CLEAR(list);
        Py_XDECREF(made);
    }
    return list;
}
