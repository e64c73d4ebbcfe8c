// Breadth-first walks over what objects refer to, which stop once their targets are decided.
//
// No Python code runs during a search, so no other thread does either: its pointers are borrowed,
// and the references that it finds can be compared with reference counts.
//
// A container is read a stretch at a time, each twice as long as the last, so that a data set
// does not hold up the search of what lies beside it. The first stretch is around the place where
// the last search found something, which makes freeing a container's items one by one linear.

#include "probe.h"

enum { FIRST_STRETCH = 32, HINTS = 61, HINTED_DEPTH = 8, NO_HOLDER = -1 };

static struct {
    const PyObject *container;  // Only compared. A stale hint costs time and nothing else.
    Py_ssize_t place;
} hints[HINTS];

bool is_globals(PyObject *object) {
    static PyObject *builtins, *spec;
    if (!PyDict_CheckExact(object)) return false;
    if (!builtins) builtins = PyUnicode_InternFromString("__builtins__");
    if (!spec) spec = PyUnicode_InternFromString("__spec__");
    return (builtins && PyDict_GetItem(object, builtins)) || (spec && PyDict_GetItem(object, spec));
}

static bool is_namespace(PyObject *object) {
    return PyType_Check(object) || PyModule_Check(object) || is_globals(object);
}

// Through NumPy's own descriptor, since a subclass's would be the user's code.
static PyObject *numpy_attribute(PyObject *array, const char *name) {
    PyObject *descriptor = PyObject_GetAttrString((PyObject *)numpy_class_of(array), name);
    if (!descriptor) return NULL;
    PyObject *value = Py_TYPE(descriptor)->tp_descr_get(descriptor, array, NULL);
    Py_DECREF(descriptor);
    return value;
}

static int visit_base(PyObject *array, visitproc visit, void *context) {
    PyObject *base = numpy_attribute(array, "base");
    Py_XDECREF(base);  // The array keeps it.
    return base ? visit(base, context) : -1;
}

static int visit_elements(PyObject *array, PyObject *temporaries, visitproc visit, void *context) {
    PyObject *dtype = numpy_attribute(array, "dtype");
    PyObject *has_objects = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
    int status = has_objects ? 0 : -1;
    if (has_objects == Py_True) {
        PyObject *ndarray = (PyObject *)numpy_class_of(array);
        PyObject *elements = PyObject_CallMethod(ndarray, "tolist", "O", array);
        status = !elements || PyList_Append(temporaries, elements) ? -1 : visit(elements, context);
        Py_XDECREF(elements);
    }
    Py_XDECREF(has_objects);
    Py_XDECREF(dtype);
    return status;
}

// What a holder holds out of the collector's sight.
static int each_hidden(PyObject *holder, PyObject *temporaries, visitproc visit, void *context) {
    if (numpy_class_of(holder)) {
        if (visit_base(holder, visit, context)) return -1;
        return visit_elements(holder, temporaries, visit, context);
    }
    Frame *frame = running_frame(holder);
    for (int i = 0; frame && i < frame_code(frame)->co_nlocalsplus; i++) {
        PyObject *value = frame_variable(frame, i);
        if (value && visit(value, context)) return -1;
    }
    return 0;
}

int each_held(PyObject *holder, PyObject *temporaries, visitproc visit, void *context) {
    if (is_namespace(holder)) return 0;
    if (PyObject_IS_GC(holder) && Py_TYPE(holder)->tp_traverse(holder, visit, context)) return -1;
    return each_hidden(holder, temporaries, visit, context);
}

static void *grown(void *items, Py_ssize_t *capacity, size_t item_size) {
    Py_ssize_t larger = *capacity ? 2 * *capacity : 256;
    if (!(items = PyMem_RawRealloc(items, (size_t)larger * item_size))) return PyErr_NoMemory();
    *capacity = larger;
    return items;
}

// The index of the object's node, which is made if there is none. -1 after an error.
static Py_ssize_t node_for(Search *search, PyObject *object) {
    Py_ssize_t index = (Py_ssize_t)map_get(&search->index, object) - 1;
    if (index >= 0) return index;
    if (search->size == search->capacity) {
        Node *nodes = grown(search->nodes, &search->capacity, sizeof(Node));
        if (!nodes) return -1;
        search->nodes = nodes;
    }
    if (map_put(&search->index, object, (void *)(search->size + 1)) < 0) return -1;
    search->nodes[search->size] = (Node){object, .holder = search->holder, .place = search->place};
    return search->size++;
}

static int enqueue(Search *search, Py_ssize_t index) {
    if (search->tail == search->queue_capacity) {
        Py_ssize_t *queue = grown(search->queue, &search->queue_capacity, sizeof(Py_ssize_t));
        if (!queue) return -1;
        search->queue = queue;
    }
    search->nodes[index].met = true;
    search->queue[search->tail++] = index;
    return 0;
}

static void remember_the_way(const Search *search) {
    Py_ssize_t holder = search->holder, place = search->place;
    for (int depth = 0; holder != NO_HOLDER && depth < HINTED_DEPTH; depth++) {
        const Node *node = &search->nodes[holder];
        size_t slot = (uintptr_t)node->object % HINTS;
        if (place >= FIRST_STRETCH / 2 || hints[slot].container == node->object) {
            hints[slot].container = node->object;
            hints[slot].place = place;
        }
        holder = node->holder;
        place = node->place;
    }
}

static bool is_decided(const Search *search, const Node *node) {
    return search->mode == HELD ? node->met : node->viewer || is_accounted_for(node);
}

static bool is_worth_reading(const Search *search, const Node *node) {
    switch (search->mode) {
        case PRIVATE:  // A generator can report references that it only borrows.
            return is_accounted_for(node) && !is_resumable(node->object);
        case ANYWHERE:
            return true;
        default:
            return !is_namespace(node->object);
    }
}

// Whether a tuple's one reference is from this thread's variables or from a list. See overwrite.c.
static bool is_out_of_reach(const Search *search, PyObject *tuple) {
    if (Py_REFCNT(tuple) > 1 || search->holder == NO_HOLDER) return false;
    Py_ssize_t above = search->nodes[search->holder].holder;
    return above == NO_HOLDER || PyList_CheckExact(search->nodes[above].object);
}

static void judge_holder(Search *search, Node *target) {
    PyObject *holder = search->reading;
    if (may_point_into_arrays(holder)) target->viewer = Py_TYPE(holder);
    if (PyTuple_CheckExact(holder) && !is_out_of_reach(search, holder)) search->may_be_lent = true;
}

// Takes note of one reference to the object.
static int meet(PyObject *object, void *context) {
    Search *search = context;
    search->work++;
    if (!PyObject_IS_GC(object) && !numpy_class_of(object)) return 0;
    Py_ssize_t index = node_for(search, object);
    if (index < 0) return -1;
    Node *node = &search->nodes[index];
    bool is_target = index < search->targets, was_decided = is_target && is_decided(search, node);
    if (search->reference == COUNTED) node->references++;
    if (is_target && search->reading && search->mode != HELD) judge_holder(search, node);
    if (!node->met && is_worth_reading(search, node)) {
        node->met = true;
        // Only an instance of a user's subclass can hold anything.
        bool is_leaf = Py_IS_TYPE(object, PlainArray) || Py_IS_TYPE(object, TrackedArray);
        if (!is_leaf && enqueue(search, index) < 0) return -1;
    }
    if (is_target) {
        search->undecided += was_decided - is_decided(search, node);
        remember_the_way(search);
    }
    return 0;
}

typedef struct {
    Search *search;
    Py_ssize_t seen, start, stop;
} Stretch;

enum { MORE = 1 };

static int meet_within(PyObject *object, void *context) {
    Stretch *stretch = context;
    if (stretch->seen == stretch->stop) return MORE;
    stretch->search->place = stretch->seen++;
    return stretch->seen > stretch->start ? meet(object, stretch->search) : 0;
}

// Meets the holder's items from `start` up to `stop`. Returns MORE if it has others after them.
static int read_stretch(Search *search, PyObject *holder, Py_ssize_t start, Py_ssize_t stop) {
    if (start < 0) start = 0;
    if (stop <= start || !PyObject_IS_GC(holder)) return 0;
    if (PyList_CheckExact(holder)) {
        for (Py_ssize_t i = start; i < stop && i < PyList_GET_SIZE(holder); i++) {
            search->place = i;
            PyObject *item = PyList_GET_ITEM(holder, i);  // NULL in a list that is being filled.
            if (item && meet(item, search) < 0) return -1;
        }
        return stop < PyList_GET_SIZE(holder) ? MORE : 0;
    }
    // The values in an instance's dict may be the instance's own, and would count twice.
    if (PyDict_CheckExact(holder) && !((PyDictObject *)holder)->ma_values) {
        PyObject *key, *value;
        for (Py_ssize_t next = start; PyDict_Next(holder, &next, &key, &value);) {
            if ((search->place = next - 1) >= stop) return MORE;
            if (meet(key, search) < 0 || meet(value, search) < 0) return -1;
        }
        return 0;
    }
    Stretch stretch = {search, 0, start, stop};
    return Py_TYPE(holder)->tp_traverse(holder, meet_within, &stretch);
}

// MLX's bound method can be running in another thread with no reference but its own. A running
// generator's variables count with this thread's frames, or else they are another thread's.
static void begin_reading(Search *search, PyObject *holder) {
    search->reading = holder;
    bool is_ignored = Py_IS_TYPE(holder, MlxBoundMethod) || running_frame(holder);
    search->reference = is_ignored ? IGNORED : COUNTED;
}

static int read_more(Search *search, Py_ssize_t index) {
    Node *node = &search->nodes[index];
    PyObject *holder = node->object;
    Py_ssize_t inner = node->radius;
    if (!inner) {
        size_t slot = (uintptr_t)holder % HINTS;
        node->centre = hints[slot].container == holder && search->targets ? hints[slot].place : 0;
    }
    // With no targets, everything is wanted, in its own order.
    Py_ssize_t first = search->targets ? FIRST_STRETCH + 2 * search->targets : PY_SSIZE_T_MAX;
    Py_ssize_t centre = node->centre, outer = node->radius = inner ? 2 * inner : first;
    search->holder = index;
    begin_reading(search, holder);
    int after = read_stretch(search, holder, centre + inner, centre + outer);
    if (after < 0 || read_stretch(search, holder, centre - outer, centre - inner) < 0) return -1;
    if (!inner && search->mode == HELD) {
        if (each_hidden(holder, search->temporaries, meet, search) < 0) return -1;
    } else if (!inner && numpy_class_of(holder) && visit_base(holder, meet, search) < 0) {
        return -1;
    }
    return after == MORE || centre > outer ? enqueue(search, index) : 0;
}

int search_begin(Search *search, Mode mode, PyObject *targets) {
    *search = (Search){.mode = mode, .holder = NO_HOLDER};
    if (!(search->temporaries = PyList_New(0))) return -1;
    if (targets && map_reserve(&search->index, (size_t)PyList_GET_SIZE(targets)) < 0) return -1;
    for (Py_ssize_t i = 0; targets && i < PyList_GET_SIZE(targets); i++) {
        if (node_for(search, PyList_GET_ITEM(targets, i)) != i) {
            if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "An array is listed twice.");
            return -1;
        }
    }
    search->undecided = search->targets = search->size;
    return 0;
}

// The root is read whoever else refers to it.
int search_add_root(Search *search, PyObject *root) {
    search->holder = NO_HOLDER;
    Py_ssize_t index = node_for(search, root);
    if (index < 0) return -1;
    return search->nodes[index].met ? 0 : enqueue(search, index);
}

// The object is never read.
int search_exclude(Search *search, PyObject *object) {
    Py_ssize_t index = node_for(search, object);
    if (index < 0) return -1;
    search->nodes[index].met = search->nodes[index].excluded = true;
    return 0;
}

int search_add_frames(Search *search, PyThreadState *thread) {
    search->holder = NO_HOLDER;
    search->reading = NULL;
    for (Frame *frame = frame_innermost(thread); frame; frame = frame_caller(frame)) {
        // A generator is a holder of its own variables, and holders stop only at real globals.
        bool shared = search->mode == PRIVATE && frame_is_resumable(frame);
        for (int i = 0; !shared && i < frame_code(frame)->co_nlocalsplus; i++) {
            PyObject *value = frame_slot(frame, i);
            search->reference = value && frame_owns_slot(frame, i) ? COUNTED : IGNORED;
            if (value && meet(value, search) < 0) return -1;
        }
        PyObject *namespaces[] = {frame->f_locals, frame->f_globals};
        for (int i = 0; i < 2; i++) {
            bool wanted = namespaces[i] && (search->mode != PRIVATE || is_globals(namespaces[i]));
            if (wanted && search_add_root(search, namespaces[i]) < 0) return -1;
        }
    }
    return 0;
}

// Goes on until `work` references have been met in all. Returns 1 if there is more to do then.
int search_run(Search *search, Py_ssize_t work) {
    while (search->head < search->tail && (search->undecided || !search->targets)) {
        if (search->work >= work) return 1;
        if (read_more(search, search->queue[search->head++]) < 0) return -1;
    }
    return 0;
}

static int meet_if_target(PyObject *object, void *context) {
    Search *search = context;
    Py_ssize_t position = (Py_ssize_t)map_get(&search->index, object);
    return 0 < position && position <= search->targets ? meet(object, search) : 0;
}

// Instead of running: reads each object of a list that has every holder once. That needs no memory.
void search_scan(Search *search, PyObject *everything) {
    search->holder = NO_HOLDER;
    for (Py_ssize_t i = 0; search->undecided && i < PyList_GET_SIZE(everything); i++) {
        PyObject *holder = PyList_GET_ITEM(everything, i);
        search->reading = NULL;
        search->reference = COUNTED;
        if (Py_TYPE(Py_TYPE(holder)) == Py_TYPE(PlainArray)) meet_if_target(holder, search);
        Py_ssize_t position = (Py_ssize_t)map_get(&search->index, holder);
        if (position && search->nodes[position - 1].excluded) continue;
        begin_reading(search, holder);
        Py_TYPE(holder)->tp_traverse(holder, meet_if_target, search);
    }
}

void search_end(Search *search) {
    map_clear(&search->index);
    PyMem_RawFree(search->nodes);
    PyMem_RawFree(search->queue);
    Py_XDECREF(search->temporaries);
    *search = (Search){.holder = NO_HOLDER};
}
