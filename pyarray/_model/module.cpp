// The model of MLX's evaluation, as an extension module. interface.py says what each function does.
// MLX's C++ interface changes between releases, so this is compiled where it is used.

#define Py_LIMITED_API 0x030B0000  // One build serves every Python.
#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <new>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "arguments.h"
#include "bound.h"
#include "explain.h"
#include "mlx/memory.h"
#include "moment.h"
#include "offload/functions.h"
#include "origins.h"
#include "plan/cache.h"
#include "plan/making.h"
#include "plan/postponing.h"
#include "resident.h"

namespace {

Origins &origins = *new Origins;  // Never destroyed: Python is gone by then.
Plans &plans = *new Plans(FOR_A_BUDGET), &report_plans = *new Plans(FOR_A_REPORT);

const Graph &graph_in(PyObject *capsule) {
    static const Graph empty;
    return capsule == Py_None ? empty : content_of<Graph>(capsule);
}

PyObject *graph_or_none(Graph graph) {
    return graph.nodes.empty() ? Py_NewRef(Py_None) : capsule_of(std::move(graph));
}

const SharedPlan &plan_in(PyObject *capsule) { return content_of<SharedPlan>(capsule); }

SafeStreams default_streams() {
    std::set<int> streams;
    for (mx::Device device : {mx::Device::cpu, mx::Device::gpu}) {
        if (!mx::is_available(device)) continue;
        if (auto stream = mx::peek_default_stream(device)) streams.insert(stream->index);
    }
    return streams;
}

SafeStreams streams_of(const Arrays &arrays) {
    std::set<int> streams;
    for (const mx::array *array : arrays) {
        if (array->has_primitive()) streams.insert(array->primitive().stream().index);
    }
    return streams;
}

Arrays pending_in(PyObject *list) { return pending_among(arrays_in(list)); }

std::vector<int> read_pending(Reader &reader, PyObject *list) {
    std::vector<int> indices;
    for (const mx::array *array : pending_in(list)) indices.push_back(reader.read(*array));
    return indices;
}

PyObject *read_outline(Arguments arguments) {
    PyObject *roots;
    arguments.parse("O", {"roots", nullptr}, &roots);
    Outline outline = outline_of(arrays_in(roots));
    if (outline.nodes.empty()) Py_RETURN_NONE;
    origins.tidy_at_next_birth(false);
    return dict_of(std::move(outline));
}

PyObject *tidy_origins(Arguments) {
    origins.tidy_at_next_birth(true);
    Py_RETURN_NONE;
}

PyObject *expand(Arguments arguments) {
    PyObject *outline;
    arguments.parse("O!", {"outline", nullptr}, &PyDict_Type, &outline);
    return capsule_of(graph_of(outline_in(outline)));
}

PyObject *outline_covers(Arguments arguments) {
    PyObject *outline, *other;
    arguments.parse("O!O!", {"outline", "other", nullptr}, &PyDict_Type, &outline, &PyDict_Type,
                    &other);
    return PyBool_FromLong(covers(outline_in(outline), outline_in(other)));
}

PyObject *read_graph(Arguments arguments) {
    PyObject *roots, *resident = nullptr, *stages = nullptr;
    int on_default_streams = false;
    arguments.parse("O|$OO!p", {"roots", "resident", "stages", "on_default_streams", nullptr},
                    &roots, &resident, &PyList_Type, &stages, &on_default_streams);
    Outline outline;
    Reader reader(outline, on_default_streams ? default_streams() : std::nullopt);
    outline.roots = read_pending(reader, roots);
    if (resident) outline.resident = read_pending(reader, resident);
    for (Py_ssize_t i = 0; stages && i < PyList_Size(stages); i++) {
        outline.stages.push_back(read_pending(reader, PyList_GetItem(stages, i)));
    }
    if (reader.size.unsafe) {
        PyErr_SetNone(PyExc_BlockingIOError);
        return nullptr;
    }
    outline.is_in_transformation = !outline.nodes.empty() && is_in_transformation();
    Graph graph = graph_of(std::exchange(outline, {}));
    settle_resident(graph);
    return graph_or_none(std::move(graph));
}

PyObject *settings_of(Arguments arguments) {
    PyObject *object;
    const char *primitive;
    arguments.parse("O!s", {"array", "primitive", nullptr}, array_type, &object, &primitive);
    Arrays arrays = {&unwrap(object)};
    for (size_t next = 0; next < arrays.size(); next++) {
        const mx::array &at = *arrays[next];
        if (!is_pending(at) || !at.has_primitive()) continue;
        std::string name = class_name_of(at.primitive());
        if (Operation found = operation_called(name); found.name == primitive) {
            SettingsReader reader = found.read_settings;
            Settings read = reader ? reader({at.primitive(), name}) : Dims();
            return list_of(read.value_or(Dims()), PyLong_FromLongLong);
        }
        for (const mx::array &input : at.inputs()) arrays.push_back(&input);
    }
    Py_RETURN_NONE;
}

PyObject *drop_rules(Arguments arguments) {
    const char *primitive;
    arguments.parse("s", {"primitive", nullptr}, &primitive);
    misread_classes.insert(primitive);
    Py_RETURN_NONE;
}

PyObject *on_gpu(Arguments arguments) {
    PyObject *capsule;
    const char *architecture;
    arguments.parse("Os", {"graph", "architecture", nullptr}, &capsule, &architecture);
    Graph graph = graph_in(capsule);
    graph.gpu = Gpu(architecture, NEVER, NEVER);
    graph.allocator = GPU_ALLOCATOR;
    for (Node &node : graph.nodes) node.on_gpu = node.operation;
    return graph_or_none(std::move(graph));
}

PyObject *bound_on_gpu(Arguments arguments) {
    PyObject *dict;
    arguments.parse("O!", {"outline", nullptr}, &PyDict_Type, &dict);
    Outline outline = outline_in(dict);
    for (Outline::Entry &node : outline.nodes) node.on_gpu = node.operation;
    std::optional<int64_t> most = bound::of(outline);
    return most ? PyLong_FromLongLong(*most) : Py_NewRef(Py_None);
}

PyObject *cut_root(Arguments arguments) {
    PyObject *capsule, *ranges;
    arguments.parse("OO!", {"graph", "box", nullptr}, &capsule, &PyList_Type, &ranges);
    const Graph &graph = graph_in(capsule);
    const Node &root = graph.nodes.at(graph.roots.at(0));
    Box box;
    for (size_t k = 0; k < root.shape.size(); k++) {
        long long start, stop;
        PyObject *range = PyList_GetItem(ranges, k);
        if (!range || !PyArg_ParseTuple(range, "LL", &start, &stop)) return nullptr;
        box.push_back({start, stop});
    }
    cuts::Found part = root.operation->cut ? root.operation->cut(graph, root, box) : cuts::Found();
    if (!part) Py_RETURN_NONE;
    auto pair = [](Range range) {
        return Py_BuildValue("LL", (long long)range.start, (long long)range.stop);
    };
    return list_of(part->inputs.at(0).value(), pair);
}

PyObject *sizes(Arguments arguments) {
    PyObject *groups, *on_streams_of = nullptr, *evaluated = Py_None;
    arguments.parse("O!|$OO", {"groups", "on_streams_of", "evaluated", nullptr}, &PyList_Type,
                    &groups, &on_streams_of, &evaluated);
    const Graph &before = graph_in(evaluated);
    Outline outline;
    Reader reader(outline, on_streams_of ? streams_of(arrays_in(on_streams_of)) : std::nullopt);
    std::vector<Size> found;
    std::vector<std::vector<int>> roots;
    std::vector<Py_ssize_t> group_of_buffer;
    for (Py_ssize_t i = 0; i < PyList_Size(groups); i++) {
        roots.push_back(read_pending(reader, PyList_GetItem(groups, i)));
        found.push_back(std::exchange(reader.size, {}));
        group_of_buffer.resize(outline.buffers.size(), i);
    }
    const Graph graph = graph_of(std::exchange(outline, {}));
    for (size_t i = 0; i < roots.size(); i++) {
        for (int root : roots[i]) found[i].slices += is_slice(graph, root);
    }
    const std::vector<bool> alone = held_by_graph_alone(graph);
    for (size_t i = 0; i < alone.size(); i++) {
        auto earlier = before.index.find(graph.nodes[graph.buffers[i].node].address);
        bool is_new = earlier != before.index.end() && before.nodes[earlier->second].operation;
        if (alone[i] && !is_new) found[group_of_buffer[i]].bytes += graph.buffers[i].bytes;
    }
    return list_of(found, [](const Size &size) {
        if (size.unsafe) return Py_NewRef(Py_None);
        return record({{"operations", PyLong_FromLongLong(size.operations)},
                       {"inputs", PyLong_FromLongLong(size.inputs)},
                       {"bytes", PyLong_FromLongLong(size.bytes)},
                       {"slices", PyLong_FromLongLong(size.slices)}});
    });
}

Replay replayed(PyObject *graph, int64_t headroom, const char *lag) {
    static const std::map<std::string, Lag> lags = {
        {"none", Lag::none}, {"usual", Lag::usual}, {"longest", Lag::longest}, {"late", Lag::late},
    };
    Replay replay(graph_in(graph), {.headroom = headroom, .lag = lags.at(lag)});
    replay.evaluate();
    return replay;
}

Replay replay_from(Arguments arguments) {
    PyObject *graph;
    long long headroom = 0;
    const char *lag = "usual";
    arguments.parse("O|$Ls", {"graph", "headroom", "lag", nullptr}, &graph, &headroom, &lag);
    return replayed(graph, headroom, lag);
}

PyObject *rise(Arguments arguments) { return PyLong_FromLongLong(replay_from(arguments).peak); }

PyObject *padded_rise(Arguments arguments) {
    return PyLong_FromLongLong(replay_from(arguments).padded_peak);
}

const Graph &only_graph(Arguments arguments) {
    PyObject *graph;
    arguments.parse("O", {"graph", nullptr}, &graph);
    return graph_in(graph);
}

PyObject *highest_rise(Arguments arguments) {
    return PyLong_FromLongLong(highest_rise_of(only_graph(arguments)));
}

PyObject *unknown(Arguments arguments) {
    std::set<std::string> names;
    for (const Node &node : only_graph(arguments).nodes) {
        if (node.operation && !node.rule()) names.insert(node.operation->name);
    }
    return list_of(names, text_of);
}

PyObject *has_rules(Arguments arguments) {
    const char *primitive;
    arguments.parse("s", {"primitive", nullptr}, &primitive);
    Operation found = rules::look_up(primitive);
    return record({{"cpu", PyBool_FromLong(found.on_cpu != nullptr)},
                   {"gpu", PyBool_FromLong(found.on_metal != nullptr)},
                   {"settings", PyBool_FromLong(found.read_settings != nullptr)}});
}

PyObject *stages(Arguments arguments) {
    const Graph &graph = only_graph(arguments);
    Replay replay(graph, {.lag = Lag::longest});
    return list_of(graph.stages, [&](const std::vector<int> &stage) {
        size_t older = replay.buffers.size();
        std::map<std::tuple<int, int, int>, long long> highs;
        for (int i : replay.order_for(stage)) {
            replay.perform(i);
            const Dims &shape = replay.node->shape;
            int last = shape.empty() ? 0 : shape.back();
            long long &high = highs[{replay.node->operation->number, shape.size(), last}];
            high = std::max<long long>(high, replay.last_high);
        }
        replay.end_stage(stage);
        auto pair = [](const auto &high) {
            auto [number, axes, last] = high.first;
            return Py_BuildValue("(iii)L", number, axes, last, high.second);
        };
        return record({{"highs", list_of(highs, pair)},
                       {"largest", largest_buffer(replay, older)}});
    });
}

PyObject *count_nodes(Arguments arguments) {
    return PyLong_FromSize_t(only_graph(arguments).nodes.size());
}

PyObject *can_plan(Arguments arguments) {
    return PyBool_FromLong(can_be_planned(only_graph(arguments)));
}

PyObject *plan(Arguments arguments) {
    PyObject *capsule;
    long long room = 0, pieces_of = 0;
    int chunk = false, for_report = false;
    arguments.parse("O|$LppL", {"graph", "room", "chunk", "for_report", "pieces_of", nullptr},
                    &capsule, &room, &chunk, &for_report, &pieces_of);
    const Graph &graph = graph_in(capsule);
    if (!can_be_planned(graph)) throw std::invalid_argument("this graph must not be rewired");
    SharedPlan found = (for_report ? report_plans : plans).within(graph, room, chunk);
    if (pieces_of) found = SearchWithCuts(graph, found, FOR_A_BUDGET.pieces).with_limit(pieces_of);
    bool is_cut = !found->cuts.pieces.empty();
    return record({
        {"steps", capsule_of(found)},
        {"rise", PyLong_FromLongLong(found->peak)},
        {"padded_rise", PyLong_FromLongLong(found->padded_peak)},
        {"arithmetic", PyFloat_FromDouble(found->own_cost)},
        {"extra_arithmetic", PyFloat_FromDouble(found->cost - found->own_cost)},
        {"is_cut", PyBool_FromLong(is_cut)},
        {"finest_piece", PyLong_FromLongLong(found->finest_piece)},
        {"plain_rise", PyLong_FromLongLong(found->plain_peak)},
    });
}

PyObject *planned(Arguments arguments) {
    PyObject *graph, *steps;
    arguments.parse("OO", {"graph", "steps", nullptr}, &graph, &steps);
    return graph_or_none(as_planned(graph_in(graph), *plan_in(steps)));
}

PyObject *begin_plan(Arguments arguments) {
    PyObject *capsule, *steps, *roots, *unfinished;
    arguments.parse("OOOO!", {"graph", "steps", "roots", "unfinished", nullptr}, &capsule, &steps,
                    &roots, &PyList_Type, &unfinished);
    const Graph &graph = graph_in(capsule);
    const Plan &plan = *plan_in(steps);
    Progress progress;
    if (auto handles = handles_of(graph, pending_in(roots))) {
        progress.streams = streams_in(graph, *handles);
        progress.stages = rewire(plan, make_pieces(plan.cuts, std::move(*handles)));
    }
    PyObject *result = capsule_of(std::move(progress));
    if (result && PyList_Append(unfinished, result) < 0) Py_CLEAR(result);
    return result;
}

Progress &only_progress(Arguments arguments) {
    PyObject *progress;
    arguments.parse("O", {"progress", nullptr}, &progress);
    return content_of<Progress>(progress);
}

PyObject *rise_ahead(Arguments arguments) {
    const Progress::Stage *stage = next_stage(only_progress(arguments));
    return stage ? PyLong_FromLongLong(stage->ahead) : Py_NewRef(Py_None);
}

PyObject *evaluate_stage(Arguments arguments) {
    Progress &progress = only_progress(arguments);
    try {
        evaluate_next_stage(progress);
    } catch (const std::exception &) {
        progress.stages.clear();  // Or else a later evaluation would meet the same error.
        progress.reads.abandon();
        throw;
    }
    Py_RETURN_NONE;
}

PyObject *shares_work(Arguments arguments) {
    PyObject *progress, *capsule;
    arguments.parse("OO", {"progress", "graph", nullptr}, &progress, &capsule);
    const Graph &graph = graph_in(capsule);
    for (const Progress::Stage &stage : content_of<Progress>(progress).stages) {
        for (const mx::array &end : pending_ends(stage)) {
            if (graph.index.contains(node_of(end).get())) Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

PyObject *rest_of(Arguments arguments) {
    PyObject *capsule, *steps, *roots;
    arguments.parse("OOO", {"graph", "steps", "roots", nullptr}, &capsule, &steps, &roots);
    const Plan &plan = *plan_in(steps);
    Graph rest = graph_of(outline_of(arrays_in(roots)));
    rest.spare_arithmetic = std::max(0.0, plan.most_cost - plan.cost);
    rest.communications = communications_left(graph_in(capsule), plan, rest);
    return graph_or_none(std::move(rest));
}

PyObject *savings(Arguments arguments) {
    PyObject *capsule, *steps;
    arguments.parse("OO", {"graph", "steps", nullptr}, &capsule, &steps);
    const Graph &graph = graph_in(capsule);
    const std::vector<int> order = Replay(graph, {}).order_for(graph.roots);
    const std::vector<Origin> made = origins.of(graph, order);
    int collecting = PyGC_Disable();  // A finalizer could drop the stacks, which are borrowed.
    PyObject *result = list_of(plan_in(steps)->cuts.savings, [&](const Saving &saving) {
        const Node &node = graph.nodes[saving.node];
        return record({
            {"bytes", PyLong_FromLongLong(saving.bytes)},
            {"operation", text_of(node.operation->name)},
            {"shape", list_of(graph.nodes[saving.shown].shape, PyLong_FromLongLong)},
            {"dtype", PyUnicode_FromString(node.dtype)},
            {"stack", Py_NewRef(made[saving.node].stack ? made[saving.node].stack : Py_None)},
            {"axes", list_of(saving.axes, PyLong_FromLongLong)},
            {"is_sliced", PyBool_FromLong(saving.is_sliced)},
            {"pieces", PyLong_FromLongLong(saving.pieces)},
        });
    });
    if (collecting) PyGC_Enable();
    return result;
}

PyObject *explain(Arguments arguments) {
    PyObject *graph, *arrays = nullptr;
    long long headroom = 0;
    const char *lag = "usual";
    arguments.parse("O|O$Ls", {"graph", "arrays", "headroom", "lag", nullptr}, &graph, &arrays,
                    &headroom, &lag);
    const Replay replay = replayed(graph, headroom, lag);
    const Moment moment(replay, origins, arrays ? arrays_in(arrays) : Arrays());
    int collecting = PyGC_Disable();  // A finalizer could drop the stacks, which are borrowed.
    PyObject *result = moment.as_dict();
    if (collecting) PyGC_Enable();
    return result;
}

PyObject *first_stacks(Arguments arguments) {
    PyObject *arrays;
    arguments.parse("O", {"arrays", nullptr}, &arrays);
    const std::vector<PyObject *> stacks = origins.of(arrays_in(arrays));
    int collecting = PyGC_Disable();  // A finalizer could drop the stacks, which are borrowed.
    PyObject *result = list_of(stacks, [](PyObject *s) { return Py_NewRef(s ? s : Py_None); });
    if (collecting) PyGC_Enable();
    return result;
}

PyObject *kept_if_postponed(Arguments arguments) {
    PyObject *outline, *array;
    arguments.parse("O!O!", {"outline", "array", nullptr}, &PyDict_Type, &outline, array_type,
                    &array);
    std::optional<Postponed> postponed = Postponed::of(outline_in(outline), unwrap(array));
    return postponed ? PyLong_FromLongLong(postponed->kept_bytes) : Py_NewRef(Py_None);
}

PyObject *as_if_postponed(Arguments arguments) {
    PyObject *dict, *arrays;
    arguments.parse("O!O", {"outline", "arrays", nullptr}, &PyDict_Type, &dict, &arrays);
    Outline changed = outline_in(dict);
    for (const mx::array *array : arrays_in(arrays)) {
        if (auto postponed = Postponed::of(outline_in(dict), *array)) postponed->apply_to(changed);
    }
    return dict_of(std::move(changed));
}

PyObject *postpone(Arguments arguments) {
    PyObject *roots, *list;
    arguments.parse("OO", {"roots", "arrays", nullptr}, &roots, &list);
    const Outline outline = outline_of(arrays_in(roots));
    const Arrays nodes = arrays_of(outline, arrays_in(roots)).value();
    std::vector<std::pair<const mx::array *, mx::array>> copies;
    for (const mx::array *array : arrays_in(list)) {
        std::optional<Postponed> postponed = Postponed::of(outline, *array);
        if (postponed) copies.emplace_back(array, postponed->copy(nodes));
    }
    for (auto &[array, copy] : copies) const_cast<mx::array &>(*array) = copy;
    Py_RETURN_NONE;
}

// A list of what `ask` returns for the graph and each of the arrays.
template <PyObject *(*ask)(const Graph &, const mx::array &)>
PyObject *for_each_array(Arguments arguments) {
    PyObject *capsule, *arrays;
    arguments.parse("OO", {"graph", "arrays", nullptr}, &capsule, &arrays);
    const Graph &graph = graph_in(capsule);
    return list_of(arrays_in(arrays), [&](const mx::array *array) { return ask(graph, *array); });
}

PyObject *role(const Graph &graph, const mx::array &array) {
    bool is_read = graph.index.contains(identity_of(array).get());
    if (const offload::Weight *weight = offload::weight_of(array)) is_read |= weight->was_just_used();
    const char *role = is_read || node_of(array).use_count() > 1 ? "input" : "idle";
    auto found = graph.index.find(node_of(array).get());
    if (found != graph.index.end() && graph.nodes[found->second].operation) role = "result";
    return PyUnicode_InternFromString(role);
}

PyObject *is_in(const Graph &graph, const mx::array &array) {
    return PyBool_FromLong(index_in(graph, array) >= 0);
}

// -1 for an array that has no data yet.
int64_t buffer_size_of(const mx::array &array) {
    if (const offload::Weight *weight = offload::weight_of(array)) return weight->tensor->kept_bytes();
    if (is_pending(array)) return -1;
    const auto &data = array.data_shared_ptr();
    if (data && data->is_owned() && array.buffer().ptr()) return array.buffer_size();
    try {
        return mx::get_array_buffer_size({array});
    } catch (const std::invalid_argument &) {
        return -1;
    }
}

PyObject *buffers(Arguments arguments) {
    PyObject *list;
    arguments.parse("O", {"arrays", nullptr}, &list);
    std::vector<int64_t> sizes, owners;
    std::unordered_map<const void *, int64_t> first_sharer;
    for (const mx::array *array : arrays_in(list)) {
        int64_t size = buffer_size_of(*array), index = owners.size();
        const auto &data = array->data_shared_ptr();
        const offload::Weight *weight = offload::weight_of(*array);
        const void *address = weight ? weight->tensor->address() : data.get();
        bool is_alone = !weight && data.use_count() <= 1 && node_of(*array).use_count() <= 1;
        bool may_share = size > 0 && !is_alone;
        sizes.push_back(size);
        owners.push_back(may_share ? first_sharer.emplace(address, index).first->second : index);
    }
    auto size = [](int64_t n) { return n < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(n); };
    return Py_BuildValue("NN", list_of(sizes, size), list_of(owners, PyLong_FromLongLong));
}

bool note_origin(PyObject *array, PyObject *stack, OriginKind kind) {
    if (array && is_passed_on(unwrap(array), kind)) return false;
    try {
        array ? origins.note(unwrap(array), stack, kind) : origins.forget(true);
    } catch (const std::bad_alloc &) {  // Then this array has no origin.
    }
    return true;
}

PyObject *set_up(Arguments arguments) {
    arguments.parse("O!O", {"array_type", "weight_error", nullptr}, &PyType_Type, &array_type,
                    &WeightError::type);
    Py_INCREF(WeightError::type);
    Py_INCREF(reinterpret_cast<PyObject *>(array_type));
    return PyCapsule_New(reinterpret_cast<void *>(note_origin), ORIGIN_CAPSULE, nullptr);
}

PyMethodDef functions[] = {
    method<set_up>("set_up"),
    method<read_outline>("outline"),
    method<tidy_origins>("tidy_origins"),
    method<expand>("expand"),
    method<outline_covers>("covers"),
    method<read_graph>("read"),
    method<settings_of>("settings_of"),
    method<drop_rules>("drop_rules"),
    method<on_gpu>("on_gpu"),
    method<bound_on_gpu>("bound_on_gpu"),
    method<cut_root>("cut_root"),
    method<sizes>("sizes"),
    method<rise>("rise"),
    method<padded_rise>("padded_rise"),
    method<highest_rise>("highest_rise"),
    method<unknown>("unknown"),
    method<has_rules>("has_rules"),
    method<stages>("stages"),
    method<count_nodes>("count_nodes"),
    method<can_plan>("can_plan"),
    method<plan>("plan"),
    method<planned>("planned"),
    method<savings>("savings"),
    method<begin_plan>("begin_plan"),
    method<rise_ahead>("rise_ahead"),
    method<evaluate_stage>("evaluate_stage"),
    method<shares_work>("shares_work"),
    method<rest_of>("rest_of"),
    method<explain>("explain"),
    method<first_stacks>("first_stacks"),
    method<kept_if_postponed>("kept_if_postponed"),
    method<as_if_postponed>("as_if_postponed"),
    method<postpone>("postpone"),
    method<for_each_array<role>>("roles"),
    method<for_each_array<is_in>>("contains"),
    method<buffers>("buffers"),
    method<offload::functions::set_offloading>("set_offloading"),
    method<offload::functions::make_stubs>("make_stubs"),
    method<offload::functions::offloaded>("offloaded"),
    method<offload::functions::are_stubs>("are_stubs"),
    method<offload::functions::check_stubs>("check_stubs"),
    method<offload::functions::failed_reads>("failed_reads"),
    method<offload::functions::withdraw_failed>("withdraw_failed"),
    method<offload::functions::stand_in>("stand_in"),
    method<offload::functions::fold_held>("fold_held"),
    method<offload::functions::twins_of>("twins_of"),
    method<offload::functions::adopt>("adopt"),
    method<offload::functions::bind_kept>("bind_kept"),
    method<offload::functions::narrow>("narrow"),
    method<offload::functions::bind>("bind"),
    method<offload::functions::evict_to>("evict_to"),
    method<offload::functions::with_constants>("with_constants"),
    method<offload::functions::note_loaded>("note_loaded"),
    method<offload::functions::forget_loaded>("forget_loaded"),
    method<offload::functions::resident_weights>("resident_weights"),
    method<offload::functions::key_of_weights>("key_of_weights"),
    method<offload::functions::forecast>("forecast"),
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_model", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace

PyMODINIT_FUNC PyInit__model() { return PyModule_Create(&definition); }
