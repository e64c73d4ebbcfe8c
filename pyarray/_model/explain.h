// What a report needs to know of a graph beyond its rise: which results are slices, which inputs
// only the graph holds, and how much of each result is used.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "rules/rules.h"

// Whether evaluating it would only make a view of part of a buffer.
inline bool is_slice(const Graph &graph, int i) {
    for (; graph.nodes[i].operation; i = graph.nodes[i].inputs[0]) {
        Rule rule = graph.nodes[i].operation->on_cpu;
        if (rule != rules::reshape && rule != rules::transpose) return rule == rules::slice;
    }
    return false;
}

// The buffers of leaves that nothing but this graph refers to.
inline std::vector<bool> held_by_graph_alone(const Graph &graph) {
    std::vector<long> readers(graph.nodes.size()), uses;
    for (const Node &node : graph.nodes) {
        for (int input : node.inputs) readers[input]++;
    }
    for (const LeafBuffer &buffer : graph.buffers) uses.push_back(buffer.uses);
    for (size_t i = 0; i < readers.size(); i++) {
        const Node &node = graph.nodes[i];
        if (node.buffer >= 0 && node.uses <= readers[i]) uses[node.buffer]--;
    }
    std::vector<bool> alone;
    for (long left : uses) alone.push_back(!left);
    return alone;
}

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
