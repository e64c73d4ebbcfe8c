// Visiting the arrays in a tree of lists, tuples and dicts.

#include "probe.h"

// MLX's own trees are far shallower. Stopping here keeps the C stack small.
enum { MAX_NESTING = 64 };

int each_array(PyObject *tree, int (*action)(PyObject *), bool only_new, int depth) {
    // What MLX only passed on has a reference from somewhere else too.
    if (only_new && Py_REFCNT(tree) > 1) return 0;
    if (is_array(tree)) return action(tree);
    if (depth == MAX_NESTING) return 0;
    bool is_dict = PyDict_Check(tree);
    if (!is_dict && !PyList_Check(tree) && !PyTuple_Check(tree)) return 0;
    int status = 0;
    Py_INCREF(tree);
    if (is_dict) {
        PyObject *value;
        for (Py_ssize_t place = 0; !status && PyDict_Next(tree, &place, NULL, &value);) {
            status = each_array(value, action, only_new, depth + 1);
        }
    } else {
        for (Py_ssize_t i = 0; !status && i < Py_SIZE(tree); i++) {
            status = each_array(PySequence_Fast_GET_ITEM(tree, i), action, only_new, depth + 1);
        }
    }
    Py_DECREF(tree);
    return status;
}

int each_new_array(PyObject *result, int (*action)(PyObject *)) {
    return each_array(result, action, true, 0);
}
