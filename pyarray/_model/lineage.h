// What becomes of each node's data in a graph. Reports tell from this what a buffer is: an old
// weight, a part of a cache, or only a temporary.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "rules/rules.h"

inline bool only_rearranges(const Operation &operation) {
    Cut cut = operation.cut;
    return cut == cuts::reshape || cut == cuts::transpose || cut == cuts::slice ||
           cut == cuts::split;
}

// Whether the node is its `k`th input in a new state: updated, converted, rearranged or extended.
// A product or a sum uses its input, and is no state of it.
inline bool carries(const Graph &graph, int i, size_t k) {
    const Node &node = graph.nodes[i];
    const Operation &operation = *node.operation;
    if (operation.name == "Depends") return k < graph.outputs(i).size() && graph.outputs(i)[k] == i;
    if (operation.cut == cuts::pointwise) return graph.nodes[node.inputs[k]].size == node.size;
    bool changes_the_first = operation.on_cpu == rules::slice_update ||
                             operation.name == "Scatter" || operation.name == "Quantize";
    return only_rearranges(operation) || operation.cut == cuts::concatenate ||
           (changes_the_first && !k);
}

class Lineage {
public:
    // For each node, the nearest of the results that carries it, or -1.
    std::vector<int> becomes;
    // The axis along which the node was extended or written to in part, or -1.
    std::vector<int> growing_axis;
    // Whether attention reads the node as its keys or its values.
    std::vector<bool> is_attended;
    // Whether a product has the node on its right, as it has a layer's weight.
    std::vector<bool> is_factor;

    Lineage(const Graph &graph, const std::vector<int> &order, const std::vector<bool> &is_result)
        : becomes(graph.nodes.size(), -1),
          growing_axis(graph.nodes.size(), -1),
          is_attended(graph.nodes.size()),
          is_factor(graph.nodes.size()),
          graph(graph) {
        for (int first : order) {
            for (int i : graph.outputs(first)) nodes.push_back(i);
        }
        find_results(is_result);
        find_growth();
        find_products();
    }

private:
    const Graph &graph;
    std::vector<int> nodes;  // Those that the evaluation computes, each after its inputs.

    // The input whose values the node has too, whole and in the same order, or -1.
    int same_values(int i) const {
        const Node &node = graph.nodes[i];
        if (node.operation->name == "Quantize") return node.inputs[0];
        if (node.operation->name != "Depends") return -1;
        return node.inputs[std::ranges::find(node.outputs, i) - node.outputs.begin()];
    }

    void find_results(const std::vector<bool> &is_result) {
        std::vector<int> distance(becomes.size());
        for (auto i = nodes.rbegin(); i != nodes.rend(); i++) {
            int result = is_result[*i] ? *i : becomes[*i];
            int steps = is_result[*i] ? 1 : distance[*i] + 1;
            const std::vector<int> &inputs = graph.nodes[*i].inputs;
            for (size_t k = 0; result >= 0 && k < inputs.size(); k++) {
                bool is_nearer = becomes[inputs[k]] < 0 || steps <= distance[inputs[k]];
                if (!is_nearer || !carries(graph, *i, k)) continue;
                becomes[inputs[k]] = result;
                distance[inputs[k]] = steps;
            }
        }
    }

    // The last axis holds features, as when the halves of a rotated key are joined again.
    void find_growth() {
        for (int i : nodes) {
            const Node &node = graph.nodes[i];
            bool is_update = node.operation->on_cpu == rules::slice_update;
            if (int same = same_values(i); same >= 0) growing_axis[i] = growing_axis[same];
            if (!is_update && node.operation->cut != cuts::concatenate) continue;
            const Dims &part = graph.nodes[node.inputs[is_update]].shape;
            for (size_t k = 0; k + 1 < part.size() && part.size() == node.shape.size(); k++) {
                if (part[k] != node.shape[k]) growing_axis[i] = k;
            }
        }
    }

    // Where MLX has no fused kernel for it, attention is a product, a softmax and a product.
    void find_products() {
        auto passes_on = [](const Node &node) {
            Cut cut = node.operation->cut;
            return only_rearranges(*node.operation) || cut == cuts::pointwise ||
                   cut == cuts::broadcast || cut == cuts::concatenate;
        };
        std::vector<bool> is_from_softmax(becomes.size()), leads_to_softmax(becomes.size());
        for (int i : nodes) {
            const Node &node = graph.nodes[i];
            auto is_from_it = [&](int input) -> bool { return is_from_softmax[input]; };
            is_from_softmax[i] = node.operation->name == "Softmax" ||
                                 (passes_on(node) && std::ranges::any_of(node.inputs, is_from_it));
        }
        for (auto i = nodes.rbegin(); i != nodes.rend(); i++) {
            const Node &node = graph.nodes[*i];
            bool is_attention = node.operation->traits.products &&
                                (leads_to_softmax[*i] || is_from_softmax[node.inputs[0]] ||
                                 node.operation->name == "ScaledDotProductAttention");
            bool is_softmax = node.operation->name == "Softmax";
            for (size_t k = 0; k < node.inputs.size(); k++) {
                int input = node.inputs[k];
                if (is_softmax || (passes_on(node) && leads_to_softmax[*i])) {
                    leads_to_softmax[input] = true;
                }
                if ((is_attention && k) || (passes_on(node) && is_attended[*i])) {
                    is_attended[input] = true;
                }
                if ((node.operation->traits.products && k) || (passes_on(node) && is_factor[*i])) {
                    is_factor[input] = true;
                }
            }
        }
        for (int i : nodes) {
            if (int same = same_values(i); same >= 0 && is_attended[same]) is_attended[i] = true;
        }
    }
};

// The evaluated array that the node is a copy of in a wider dtype, or -1.
inline int widened_leaf(const Graph &graph, int i) {
    const Node &node = graph.nodes[i];
    if (!node.operation || node.operation->name != "AsType") return -1;
    int input = node.inputs[0];
    while (graph.nodes[input].operation && only_rearranges(*graph.nodes[input].operation)) {
        input = graph.nodes[input].inputs[0];
    }
    const Node &leaf = graph.nodes[input];
    return !leaf.operation && leaf.itemsize < node.itemsize ? input : -1;
}
