// The highest moment of a replay, as the fields of `Moment` in `_peaks/moment.py`.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "calls.h"
#include "explain.h"
#include "lineage.h"
#include "origins.h"

inline PyObject *text_of(const std::string &text) { return PyUnicode_FromString(text.c_str()); }

// Of the buffers from the `first` on. None if there are none.
inline PyObject *largest_buffer(const Replay &replay, size_t first) {
    std::span made = std::span(replay.buffers).subspan(first);
    if (made.empty()) Py_RETURN_NONE;
    const Buffer &largest = *std::ranges::max_element(made, {}, &Buffer::bytes);
    const Node &node = replay.graph.nodes[largest.node];
    return record({{"bytes", PyLong_FromLongLong(largest.bytes)},
                   {"operation", text_of(node.operation->name)},
                   {"shape", list_of(node.shape, PyLong_FromLongLong)},
                   {"dtype", PyUnicode_FromString(node.dtype)},
                   {"is_workspace", PyBool_FromLong(largest.is_workspace)}});
}

// Its records refer to the program's `arrays` by their places in that list.
class Moment {
public:
    Moment(const Replay &replay, const Origins &known, const Arrays &arrays)
        : replay(replay),
          graph(replay.graph),
          consumption(replay),
          origins(known.of(graph, replay.order)),
          nodes(nodes_of(graph, arrays)),
          lineage(graph, replay.order, results()),
          places(graph.nodes.size(), -1),
          uses(replay.buffers.size()) {
        for (size_t place = nodes.size(); place--;) {
            if (nodes[place] < 0) continue;
            places[nodes[place]] = place;
            if (Use *use = use_of(nodes[place])) use->owner = place;
        }
        for (size_t i = 0; i < graph.nodes.size(); i++) {
            Use *use = graph.nodes[i].operation ? nullptr : use_of(i);
            if (use && use->becomes < 0) use->becomes = lineage.becomes[i];
            if (use) use->is_loaded |= origins[i].is_loaded;
        }
        for (int i : replay.order) {
            for (int input : graph.nodes[i].inputs) {
                if (Use *use = use_of(input)) use->is_read_backward |= origins[i].is_backward;
                if (!graph.nodes[input].operation) use_of(input)->readers++;
            }
        }
    }

    PyObject *as_dict() const {
        const std::vector<bool> alone = held_by_graph_alone(graph);
        std::vector<int> inputs, made;
        for (int64_t i = 0; i < replay.buffers_at_peak; i++) {
            if (!replay.is_alive_at_peak(i) || !replay.buffers[i].bytes) continue;
            if (i >= replay.first_temporary) made.push_back(i);
            if (i < int64_t(alone.size()) && alone[i]) inputs.push_back(i);
        }
        auto is_checkpoint = [](const Node &node) {
            return node.operation && node.operation->name == "CustomTransforms";
        };
        auto buffer = [&](int i) { return buffer_as_dict(i); };
        auto name = [](const auto &entry) { return text_of(entry.first); };
        return record({
            {"rise", PyLong_FromLongLong(replay.peak)},
            {"resident_bytes", PyLong_FromLongLong(replay.resident_bytes)},
            {"inputs", list_of(inputs, buffer)},
            {"made", list_of(made, buffer)},
            {"arrays", list_of(nodes, [&](int i) { return array_as_dict(i); })},
            {"unknown", list_of(replay.unknown, name)},
            {"on_metal", PyBool_FromLong(graph.gpu.has_value())},
            {"largest", largest_buffer(replay, graph.buffers.size())},
            {"has_checkpoints", PyBool_FromLong(std::ranges::any_of(graph.nodes, is_checkpoint))},
            {"has_placeholder", PyBool_FromLong(graph.has_placeholder)},
            {"trains", PyBool_FromLong(std::ranges::any_of(origins, &Origin::is_backward))},
        });
    }

private:
    // What is done with a buffer. The last three are only for a leaf's, which several nodes can
    // have.
    struct Use {
        int owner = -1;  // The place of an array that has it when the evaluation ends.
        bool is_read_backward = false;
        int becomes = -1, readers = 0;
        bool is_loaded = false;
    };

    const Replay &replay;
    const Graph &graph;
    const Consumption consumption;
    const std::vector<Origin> origins;
    const std::vector<int> nodes;  // Of each array, or -1.
    const Lineage lineage;
    std::vector<int> places;  // Of each node's array, or -1.
    std::vector<Use> uses;

    static std::vector<int> nodes_of(const Graph &graph, const Arrays &arrays) {
        std::vector<int> found;
        for (const mx::array *array : arrays) found.push_back(index_in(graph, *array));
        return found;
    }

    std::vector<bool> results() const {
        std::vector<bool> is_result(graph.nodes.size());
        for (int i : nodes) {
            if (i >= 0) is_result[i] = graph.nodes[i].operation;
        }
        return is_result;
    }

    Use *use_of(int node) {
        int buffer = replay.values[node].buffer;
        return buffer < 0 ? nullptr : &uses[buffer];
    }

    PyObject *place_of(int node) const {
        return node < 0 || places[node] < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(places[node]);
    }

    static PyObject *unless_negative(int number) {
        return number < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(number);
    }

    PyObject *buffer_as_dict(int index) const {
        const Buffer &buffer = replay.buffers[index];
        const Use &use = uses[index];
        const Node &node = graph.nodes[buffer.node];
        const Origin &origin = origins[buffer.node];
        const Dims &shape = graph.nodes[consumption.shown[buffer.node]].shape;
        bool is_sliced = !buffer.is_workspace && 2 * consumption.taken[buffer.node] <= node.size;
        int64_t wait = buffer.freed == NEVER ? -1 : buffer.last_step - buffer.first_step;
        bool is_activation = node.operation && !origin.is_backward && use.is_read_backward;
        int becomes = node.operation ? lineage.becomes[buffer.node] : use.becomes;
        int leaf = widened_leaf(graph, buffer.node);
        return record({
            {"bytes", PyLong_FromLongLong(buffer.bytes)},
            {"operation", text_of(node.operation ? node.operation->name : "")},
            {"shape", list_of(shape, PyLong_FromLongLong)},
            {"dtype", PyUnicode_FromString(node.dtype)},
            {"stack", Py_NewRef(origin.stack ? origin.stack : Py_None)},
            {"wait", PyLong_FromLongLong(wait)},
            {"is_workspace", PyBool_FromLong(buffer.is_workspace)},
            {"is_sliced", PyBool_FromLong(is_sliced)},
            {"is_activation", PyBool_FromLong(is_activation)},
            {"is_loaded", PyBool_FromLong(use.is_loaded)},
            {"readers", PyLong_FromLong(use.readers)},
            {"owner", unless_negative(use.owner)},
            {"becomes", place_of(buffer.is_workspace ? -1 : becomes)},
            {"widens", unless_negative(leaf < 0 ? -1 : uses[graph.nodes[leaf].buffer].owner)},
        });
    }

    PyObject *array_as_dict(int i) const {
        if (i < 0) Py_RETURN_NONE;
        const Node &node = graph.nodes[i];
        const Use use = node.operation ? Use() : uses[node.buffer];
        return record({
            {"operation", text_of(node.operation ? node.operation->name : "")},
            {"first_sibling", PyLong_FromLong(graph.first_sibling(i))},
            {"is_gradient", PyBool_FromLong(origins[i].is_backward)},
            {"is_attended", PyBool_FromLong(lineage.is_attended[i])},
            {"is_factor", PyBool_FromLong(lineage.is_factor[i])},
            {"growing_axis", unless_negative(lineage.growing_axis[i])},
            {"is_loaded", PyBool_FromLong(use.is_loaded)},
            {"readers", PyLong_FromLong(use.readers)},
            {"becomes", place_of(use.becomes)},
        });
    }
};
