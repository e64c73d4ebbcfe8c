// The model of MLX's evaluation, as an extension module. loader.py says what each function does.
// MLX's C++ interface changes between releases, so this is compiled where it is used.

#define Py_LIMITED_API 0x030B0000  // One build serves every Python.
#include "origins.h"

namespace {

constexpr const char *GRAPH_CAPSULE = "pyarray.graph";

Origins &origins = *new Origins;  // Never destroyed: Python is gone by then.
PyTypeObject *array_type;

// Python may not see an exception of C++.
template <PyObject *(*function)(PyObject *)>
PyObject *guarded(PyObject *, PyObject *args) {
    try {
        return function(args);
    } catch (const ForeignGraph &) {
        PyErr_SetNone(PyExc_BlockingIOError);
    } catch (const std::bad_alloc &) {
        PyErr_NoMemory();
    } catch (const std::exception &error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

std::vector<const mx::array *> arrays_in(PyObject *list) {
    std::vector<const mx::array *> arrays;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!PyObject_TypeCheck(item, array_type)) throw std::invalid_argument("not an array");
        arrays.push_back(&unwrap(item));
    }
    return arrays;
}

const Graph &graph_in(PyObject *capsule) {
    void *graph = PyCapsule_GetPointer(capsule, GRAPH_CAPSULE);
    if (!graph) throw std::invalid_argument("not a graph");
    return *static_cast<Graph *>(graph);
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

PyObject *read_graph(PyObject *args) {
    PyObject *roots, *resident;
    int others_are_busy;
    if (!PyArg_ParseTuple(args, "O!O!p", &PyList_Type, &roots, &PyList_Type, &resident,
                          &others_are_busy)) {
        return nullptr;
    }
    auto graph = std::make_unique<Graph>();
    Reader reader(*graph, others_are_busy);
    for (auto [list, indices] : {std::pair(roots, &graph->roots), {resident, &graph->resident}}) {
        for (const mx::array *array : arrays_in(list)) {
            if (is_pending(*array)) indices->push_back(reader.read(*array));
        }
    }
    if (graph->nodes.empty()) Py_RETURN_NONE;
    return PyCapsule_New(graph.release(), GRAPH_CAPSULE,
                         [](PyObject *capsule) { delete &graph_in(capsule); });
}

Replay replay_from(PyObject *args) {
    PyObject *capsule;
    long long headroom;
    int stepwise, all_on_metal;
    if (!PyArg_ParseTuple(args, "OLpp", &capsule, &headroom, &stepwise, &all_on_metal)) {
        throw std::invalid_argument("bad arguments");
    }
    const char *setting = std::getenv("MLX_BFS_MAX_WIDTH");
    size_t width = std::max(1, setting ? std::atoi(setting) : 20);
    return Replay(graph_in(capsule), {headroom, bool(stepwise), bool(all_on_metal), width});
}

PyObject *rise(PyObject *args) { return PyLong_FromLongLong(replay_from(args).peak); }

// What is made of each node's result by those that read it.
struct Consumption {
    std::vector<int> shown;      // The node that has the shape that Python saw.
    std::vector<int64_t> taken;  // How many of its elements lead anywhere.

    explicit Consumption(const Replay &replay) {
        const std::vector<Node> &nodes = replay.graph.nodes;
        for (size_t i = 0; i < nodes.size(); i++) {
            shown.push_back(i);
            taken.push_back(replay.values[i].uses ? nodes[i].size : 0);
        }
        for (auto i = replay.order.rbegin(); i != replay.order.rend(); i++) {
            const Node &node = nodes[*i];
            Rule rule = node.operation->on_cpu;
            bool is_selective = rule == rules::slice || rule == rules::reshape ||
                                rule == rules::transpose || rule == rules::unary ||
                                rule == rules::elementwise || rule == rules::compiled ||
                                node.operation->name == "Gather";
            for (int input : node.inputs) {
                int64_t needed = is_selective && node.outputs.empty() ? taken[*i] : NEVER;
                taken[input] += std::min(needed, nodes[input].size - taken[input]);
                // A batch of products is computed as one matrix, and then given its shape.
                bool is_batch = node.operation->name == "Unflatten" && nodes[input].uses == 1;
                if (is_batch) shown[input] = *i;
            }
        }
    }
};

// The buffers of leaves that nothing but this graph refers to.
std::vector<bool> held_by_graph_alone(const Replay &replay) {
    const Graph &graph = replay.graph;
    std::vector<long> uses;
    for (const LeafBuffer &buffer : graph.buffers) uses.push_back(buffer.uses);
    for (const Value &value : replay.values) {
        if (!value->operation && !value.uses) uses[value->buffer]--;
    }
    std::vector<bool> alone;
    for (long left : uses) alone.push_back(!left);
    return alone;
}

// With `all_inputs`, also those that it has let go of by its peak.
template <bool all_inputs>
PyObject *explain(PyObject *args) {
    const Replay replay = replay_from(args);
    const Graph &graph = replay.graph;
    const Consumption consumption(replay);
    const std::vector<bool> alone = held_by_graph_alone(replay);
    std::vector<Buffer> inputs, temporaries;
    for (int64_t i = 0; i < replay.buffers_at_peak; i++) {
        if (!(all_inputs || replay.is_alive_at_peak(i)) || !replay.buffers[i].bytes) continue;
        if (i >= replay.first_temporary && !all_inputs) temporaries.push_back(replay.buffers[i]);
        if (i < int64_t(alone.size()) && alone[i]) inputs.push_back(replay.buffers[i]);
    }
    bool on_gpu = std::any_of(graph.nodes.begin(), graph.nodes.end(),
                              [](const Node &node) { return node.on_gpu; });

    const std::vector<PyObject *> stacks = origins.of(graph, replay.order);
    auto describe = [&](const Buffer &buffer) {
        const Node &node = graph.nodes[buffer.node];
        const Dims &shape = graph.nodes[consumption.shown[buffer.node]].shape;
        bool is_sliced = !buffer.is_workspace && 2 * consumption.taken[buffer.node] <= node.size;
        int64_t wait = buffer.freed == NEVER ? -1 : buffer.last_step - buffer.first_step;
        return Py_BuildValue("LsNsOLOO", (long long)buffer.bytes,
                             node.operation ? node.operation->name.c_str() : "",
                             list_of(shape, PyLong_FromLongLong), node.dtype,
                             stacks[buffer.node] ? stacks[buffer.node] : Py_None, (long long)wait,
                             buffer.is_workspace ? Py_True : Py_False,
                             is_sliced ? Py_True : Py_False);
    };
    auto name = [](const auto &entry) { return PyUnicode_FromString(entry.first.c_str()); };
    int collecting = PyGC_Disable();  // A finalizer could drop the stacks, which are borrowed.
    PyObject *result = Py_BuildValue(
        "LLNNNOO", (long long)replay.peak, (long long)replay.resident_bytes,
        list_of(inputs, describe), list_of(temporaries, describe), list_of(replay.unknown, name),
        on_gpu || replay.pace.all_on_metal ? Py_True : Py_False,
        graph.has_placeholder ? Py_True : Py_False);
    if (collecting) PyGC_Enable();
    return result;
}

PyObject *roles(PyObject *args) {
    PyObject *capsule, *list;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyList_Type, &list)) return nullptr;
    static const Graph empty;
    const Graph &graph = capsule == Py_None ? empty : graph_in(capsule);
    return list_of(arrays_in(list), [&](const mx::array *array) {
        bool is_read = graph.index.contains(identity_of(*array).get());
        const char *role = is_read || node_of(*array).use_count() > 1 ? "input" : "idle";
        auto found = graph.index.find(node_of(*array).get());
        if (found != graph.index.end() && graph.nodes[found->second].operation) role = "result";
        return PyUnicode_InternFromString(role);
    });
}

void note_origin(PyObject *array, PyObject *stack, OriginKind kind) {
    try {
        array ? origins.note(array, stack, kind) : origins.forget(true);
    } catch (const std::bad_alloc &) {  // Then this array has no origin.
    }
}

PyObject *set_up(PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!", &PyType_Type, &array_type)) return nullptr;
    Py_INCREF(reinterpret_cast<PyObject *>(array_type));
    return PyCapsule_New(reinterpret_cast<void *>(note_origin), ORIGIN_CAPSULE, nullptr);
}

PyMethodDef functions[] = {
    {"set_up", guarded<set_up>, METH_VARARGS, nullptr},
    {"read", guarded<read_graph>, METH_VARARGS, nullptr},
    {"rise", guarded<rise>, METH_VARARGS, nullptr},
    {"explain", guarded<explain<false>>, METH_VARARGS, nullptr},
    {"explain_inputs", guarded<explain<true>>, METH_VARARGS, nullptr},
    {"roles", guarded<roles>, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_model", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace

PyMODINIT_FUNC PyInit__model() { return PyModule_Create(&definition); }
