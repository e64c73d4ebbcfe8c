// Counting an array's references and replacing its buffer, with no other thread and no
// KeyboardInterrupt in between.
//
// A NumPy view holds a raw pointer into the buffer, and so may another thread in the middle of a
// call. Neither can always be seen, but each holds a reference to the array. So an array is
// replaced only if every reference to it is found in this thread's frames, or in an object that
// is known to hold no pointer.

#include "probe.h"

// How many references to look at before trying a wider search: a few milliseconds' worth, and
// some for each object that the search starts from.
enum { PATIENCE = 100000, PATIENCE_EACH = 16 };

typedef struct {
    Search *search;
    int depth;
} Lender;

// A call such as `f(*job.args)` borrows the tuple's references and adds none. So the tuples among
// another thread's variables, and among their attributes, do not account for anything.
static int exclude_lent(PyObject *object, void *context) {
    Lender *lender = context;
    if (PyTuple_CheckExact(object)) return search_exclude(lender->search, object);
    bool is_container = PyList_Check(object) || PyDict_Check(object) || PyAnySet_Check(object);
    bool is_attributes = PyDict_CheckExact(object) && !is_globals(object);
    bool goes_on = lender->depth == 0 ? !is_container : lender->depth == 1 && is_attributes;
    if (!goes_on || !PyObject_IS_GC(object)) return 0;
    Lender deeper = {lender->search, lender->depth + 1};
    return Py_TYPE(object)->tp_traverse(object, exclude_lent, &deeper);
}

static int exclude_other_threads(Search *search) {
    Lender lender = {search, 0};
    for (PyThreadState *thread = first_thread(); thread; thread = PyThreadState_Next(thread)) {
        if (thread == PyThreadState_Get()) continue;
        for (Frame *frame = frame_innermost(thread); frame; frame = frame_caller(frame)) {
            for (int i = 0; i < frame_code(frame)->co_nlocalsplus; i++) {
                PyObject *value = frame_variable(frame, i);
                if (value && exclude_lent(value, &lender)) return -1;
            }
        }
    }
    return 0;
}

typedef struct {
    PyObject *arrays;
    PyObject *spared;  // One of them that is never to be replaced, or None.
    PyObject *listed;  // Objects from the collector to search too. Its references are counted.
    bool minds_other_threads;
} Count;

// Searches from this thread's frames, and from the objects that are listed.
static int search_from(Search *search, Mode mode, const Count *count) {
    PyObject *listed = count->listed;
    search_end(search);
    if (search_begin(search, mode, count->arrays) < 0) return -1;
    for (Py_ssize_t i = 0; count->spared != Py_None && i < search->targets; i++) {
        if (search->nodes[i].object != count->spared) continue;
        search->nodes[i].viewer = PlainArray;  // Never accounted for, and not worth looking for.
        search->undecided--;
    }
    if ((count->minds_other_threads && exclude_other_threads(search) < 0) ||
        search_add_root(search, count->arrays) < 0 ||
        search_add_frames(search, PyThreadState_Get()) < 0) {
        return -1;
    }
    if (mode == ANYWHERE && !is_frozen(listed)) {
        search_scan(search, listed);
        return 0;
    }
    if (listed && search_add_root(search, listed) < 0) return -1;
    if (mode == ANYWHERE && search_add_root(search, PyImport_GetModuleDict()) < 0) return -1;
    Py_ssize_t starts = search->targets + (listed ? PyList_GET_SIZE(listed) : 0);
    Py_ssize_t work = mode == ANYWHERE ? PY_SSIZE_T_MAX : PATIENCE + PATIENCE_EACH * starts;
    return search_run(search, work) < 0 ? -1 : 0;
}

// Reading the other threads' frames takes time for each, so it is done only where it can matter.
static int count_from(Search *search, Mode mode, Count *count) {
    if (search_from(search, mode, count) < 0) return -1;
    bool is_alone = !PyThreadState_Next(first_thread());
    if (!search->may_be_lent || count->minds_other_threads || is_alone) return 0;
    count->minds_other_threads = true;
    return search_from(search, mode, count);
}

// Looks in ever costlier places: near the frames, among new objects, and everywhere.
static int count_references(Search *search, Count *count) {
    if (count_from(search, NEAR, count) < 0) return -1;
    if (!search->undecided) return 0;
    if (!(count->listed = collected(YOUNGEST)) || count_from(search, NEAR, count) < 0) return -1;
    if (!search->undecided) return 0;
    Py_CLEAR(count->listed);
    if (!(count->listed = collected(EVERY_GENERATION))) return -1;
    return count_from(search, ANYWHERE, count);
}

static int refuse(PyObject *refusals, Py_ssize_t index, PyTypeObject *viewer) {
    PyObject *key = PyLong_FromSsize_t(index);
    int status = key ? PyDict_SetItem(refusals, key, viewer ? (PyObject *)viewer : Py_None) : -1;
    Py_XDECREF(key);
    return status;
}

static int replace(PyObject *assign, PyObject *array, PyObject *value, PyObject *type) {
    PyObject *arguments[] = {array, Py_Ellipsis, value};
    PyObject *nothing = PyObject_Vectorcall(assign, arguments, 3, NULL);
    Py_XDECREF(nothing);
    if (!nothing) return -1;
    Birth *birth = recording ? birth_of(array) : NULL;
    if (birth) birth->group = 0;
    if (Py_IS_TYPE(array, (PyTypeObject *)type)) return 0;
    // A plain one has no data left to account for.
    if (!PyObject_TypeCheck(array, TrackedArray)) birth_forget(array);
    return set_class(array, (PyTypeObject *)type);
}

static bool fits(PyObject *arrays, PyObject *values, PyObject *classes) {
    Py_ssize_t count = PyList_GET_SIZE(arrays);
    if (!PyList_Check(values) || !PyList_Check(classes) || PyList_GET_SIZE(values) != count ||
        PyList_GET_SIZE(classes) != count) {
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyType_Check(PyList_GET_ITEM(classes, i))) return false;
    }
    return true;
}

static int act(Search *search, PyObject *values, PyObject *classes, bool all_or_none,
               PyObject **listed, PyObject *refusals) {
    for (Py_ssize_t i = 0; i < search->targets; i++) {
        Node *node = &search->nodes[i];
        node->met = is_accounted_for(node);
        if (!node->met && refuse(refusals, i, node->viewer) < 0) return -1;
    }
    Py_CLEAR(*listed);
    if (values == Py_None || (all_or_none && PyDict_GET_SIZE(refusals))) return 0;
    for (Py_ssize_t i = 0; i < search->targets; i++) {
        search->nodes[i].references = Py_REFCNT(search->nodes[i].object);
    }
    PyObject *assign = PyObject_GetAttrString((PyObject *)PlainArray, "__setitem__");
    int status = assign ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < search->targets; i++) {
        Node *node = &search->nodes[i];
        if (!node->met) continue;
        // Dropping a buffer that another library lent can run a finalizer, and so other threads.
        status = Py_REFCNT(node->object) > node->references
                     ? refuse(refusals, i, NULL)
                     : replace(assign, node->object, PyList_GET_ITEM(values, i),
                               PyList_GET_ITEM(classes, i));
    }
    Py_XDECREF(assign);
    return status;
}

static PyObject *py_overwrite(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *names[] = {"arrays", "values", "classes", "spared", "all_or_none", NULL};
    PyObject *arrays, *values, *classes, *spared;
    int all_or_none;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!$OOOp", names, &PyList_Type, &arrays, &values,
                                     &classes, &spared, &all_or_none)) {
        return NULL;
    }
    if (values != Py_None && !fits(arrays, values, classes)) {
        return PyErr_Format(PyExc_ValueError, "Expected a value and a class for each array.");
    }
    PyObject *refusals = PyDict_New();
    if (!refusals || !PyList_GET_SIZE(arrays)) return refusals;
    int collecting = PyGC_Disable();
    Search search = {.mode = NEAR};
    Count count = {.arrays = arrays, .spared = spared};
    if (count_references(&search, &count) < 0 ||
        act(&search, values, classes, all_or_none, &count.listed, refusals) < 0) {
        Py_CLEAR(refusals);
    }
    Py_XDECREF(count.listed);
    search_end(&search);
    if (collecting) PyGC_Enable();
    return refusals;
}

PyMethodDef overwrite_functions[] = {
    {"overwrite", WITH_KEYWORDS(py_overwrite), NULL},
    {NULL, NULL, 0, NULL},
};
