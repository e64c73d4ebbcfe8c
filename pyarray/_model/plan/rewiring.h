// Carrying out a plan on MLX's own graph. A node's inputs are only ever replaced by nodes of the
// same value, so the graph is right at every moment, wherever the work stops.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../calls.h"
#include "../reader.h"
#include "mlx/transforms.h"
#include "../fit/stages.h"
#include "reading.h"

using Handles = std::vector<mx::array>;

// The array of each node, or nothing if the graph is no longer as it was read.
inline std::optional<Handles> handles_of(const Graph &graph, const Arrays &roots) {
    std::vector<const mx::array *> arrays(graph.nodes.size());
    auto matches = [&](int i, const mx::array &array) {
        arrays[i] = &array;
        return node_of(array).get() == graph.nodes[i].address &&
               is_pending(array) == (graph.nodes[i].operation || graph.nodes[i].is_weight);
    };
    auto is_root = [&](int i, const mx::array *root) { return matches(i, *root); };
    if (!std::ranges::equal(graph.roots, roots, is_root)) return {};
    Handles handles;
    handles.reserve(arrays.size());
    for (const Node &node : graph.nodes) {  // Each comes after a node that refers to it.
        const mx::array &array = *arrays[handles.size()];
        handles.push_back(array);
        if (!node.operation) continue;
        if (!std::ranges::equal(node.inputs, array.inputs(), matches)) return {};
        for (const mx::array &sibling : array.siblings()) {
            if (!matches(node.outputs.at(sibling.sibling_position()), sibling)) return {};
        }
    }
    return handles;
}

inline Handles handles_at(const Handles &handles, const std::vector<int> &nodes) {
    Handles found;
    found.reserve(nodes.size());
    for (int i : nodes) found.push_back(handles[i]);
    return found;
}

inline bool reads(const mx::array &array, const Handles &handles, const std::vector<int> &nodes) {
    auto is_same = [&](const mx::array &input, int i) { return input.id() == handles[i].id(); };
    return std::ranges::equal(array.inputs(), nodes, is_same);
}

// New outputs of the same primitive. A random one has the same key, and so gives the same numbers.
inline Handles again(const mx::array &original, const Handles &inputs,
                     const std::optional<mx::Shape> &shape = {}) {
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const mx::array &output : original.outputs()) {
        shapes.push_back(shape.value_or(output.shape()));
        dtypes.push_back(output.dtype());
    }
    return mx::array::make_arrays(std::move(shapes), dtypes, original.primitive_ptr(), inputs);
}

// The stages of a plan that have yet to run. Its references are weak: a strong one would keep a
// buffer from being reused, and keep the graph alive if the plan is interrupted.
struct Progress {
    struct Stage {
        std::vector<std::weak_ptr<void>> ends, reads;
        int64_t ahead;
    };

    std::deque<Stage> stages;
    ReadsAhead reads;
    std::vector<mx::Stream> streams;
};

inline Handles pending_ends(const Progress::Stage &stage) {
    Handles ends;
    for (const std::weak_ptr<void> &end : stage.ends) {
        std::optional<mx::array> array = array_of(end);
        if (array && is_pending(*array)) ends.push_back(*array);
    }
    return ends;
}

// Drops the stages at the front that have run, or that nothing needs any longer.
inline const Progress::Stage *next_stage(Progress &progress) {
    auto &stages = progress.stages;
    while (!stages.empty() && pending_ends(stages.front()).empty()) stages.pop_front();
    if (stages.empty()) progress.reads.abandon();
    return stages.empty() ? nullptr : &stages.front();
}

inline std::deque<Progress::Stage> rewire(const Plan &plan, Handles handles) {
    size_t own = handles.size();
    // A copy that the plan went on to leave out is never made, and keeps a stand-in.
    handles.resize(own + plan.originals.size(), mx::array({}, mx::bool_, nullptr, {}));
    for (const Step &step : plan.steps) {
        if (size_t(step.node) >= own) {
            const mx::array &original = handles[plan.originals[step.node - own]];
            Handles copies = again(original, handles_at(handles, step.inputs));
            std::move(copies.begin(), copies.end(), handles.begin() + step.node);
        } else if (!reads(handles[step.node], handles, step.inputs)) {
            // Each sibling has its own list, and MLX reads that of whichever it meets.
            for (mx::array &output : handles[step.node].outputs()) {
                output.inputs() = handles_at(handles, step.inputs);
            }
        }
    }
    std::deque<Progress::Stage> stages;
    for (const Stage &stage : plan.stages) {
        stages.push_back({{}, {}, stage.ahead});
        for (int i : stage.reads) stages.back().reads.push_back(node_of(handles[i]));
        for (int i : stage.ends) stages.back().ends.push_back(node_of(handles[i]));
    }
    return stages;
}

// Returns once the buffers that the work used have been let go of.
inline void evaluate_next_stage(Progress &progress) {
    if (!next_stage(progress)) return;
    const Progress::Stage stage = std::move(progress.stages.front());
    progress.stages.pop_front();
    Handles ends;
    for (mx::array &end : pending_ends(stage)) {
        if (!progress.reads.begin(end)) ends.push_back(std::move(end));
    }
    for (const std::weak_ptr<void> &read : stage.reads) progress.reads.finish(read);
    if (ends.empty()) return;
    without_gil([&] {
        mx::eval(std::move(ends));
        for (mx::Stream stream : progress.streams) mx::synchronize(stream);
    });
}

inline std::vector<mx::Stream> streams_in(const Graph &graph, const Handles &handles) {
    std::vector<mx::Stream> streams;
    for (size_t i = 0; i < graph.nodes.size(); i++) {
        auto is_its = [&](mx::Stream stream) { return stream.index == graph.nodes[i].stream; };
        if (!graph.nodes[i].operation || std::ranges::any_of(streams, is_its)) continue;
        streams.push_back(handles[i].primitive().stream());
    }
    return streams;
}

// The nodes of `rest` that are the plan's communications, in their order.
inline std::vector<int> communications_left(const Graph &graph, const Plan &plan,
                                            const Graph &rest) {
    std::vector<int> left;
    for (int i : plan.communications) {
        auto found = rest.index.find(graph.nodes[i].address);
        if (found == rest.index.end()) continue;
        const Node &node = rest.nodes[found->second];
        if (node.operation && node.communicates()) left.push_back(found->second);
    }
    return left;
}
