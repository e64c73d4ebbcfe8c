// Telling which nodes of a graph are *derived*: computed from weights, as a cast, a quantized copy
// or a merged adapter is, and not from the program's data. A wrong answer costs only time or
// memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "../reader.h"

namespace offload {

using Entry = Outline::Entry;

// Every node, each after its inputs.
inline std::vector<int> inputs_first(const Outline &outline) {
    enum State : char { UNSEEN, OPEN, DONE };
    std::vector<State> states(outline.nodes.size());
    std::vector<int> order, stack;
    order.reserve(states.size());
    for (int start = states.size(); start--;) {
        for (stack.push_back(start); !stack.empty();) {
            int i = stack.back();
            if (states[i] == UNSEEN) {
                states[i] = OPEN;
                for (int64_t input : outline[outline.nodes[i].inputs]) {
                    if (states[input] == UNSEEN) stack.push_back(input);
                }
                continue;
            }
            if (std::exchange(states[i], DONE) == OPEN) order.push_back(i);
            stack.pop_back();
        }
    }
    return order;
}

inline const Entry &input_of(const Outline &outline, const Entry &node, size_t place) {
    return outline.nodes[outline[node.inputs][place]];
}

// The node's place among its siblings.
inline size_t position_of(const Outline &outline, int i) {
    auto outputs = outline[outline.nodes[i].outputs];
    return std::ranges::find(outputs, i) - outputs.begin();
}

// Whether it is `table[rows]` or `tables[which, rows]`: a gather along the first axes.
inline bool is_lookup(const Outline &outline, const Entry &node) {
    if (!node.operation || node.operation->cut != cuts::gather || !node.has_settings) return false;
    auto axes = outline[node.details];
    for (size_t k = 0; k < axes.size(); k++) {
        size_t place = input_of(outline, node, 1).shape.length + k;
        if (size_t(axes[k]) != k || outline[node.shape][place] != 1) return false;
    }
    return !axes.empty();
}

// Whether it is `table[3]`, as when the layers of a model lie in one tensor.
inline bool is_fixed_row(const Outline &outline, const Entry &node) {
    if (node.inputs.length != 2 || !is_lookup(outline, node)) return false;
    const Entry &index = input_of(outline, node, 1);
    return !index.operation && !index.is_weight && !index.shape.length;
}

class Derived {
public:
    const std::vector<int> order;

    explicit Derived(const Outline &outline)
        : order(inputs_first(outline)),
          outline(outline),
          sources(order.size()),
          readers(order.size()) {
        for (int i : order) {
            for (int64_t input : outline[outline.nodes[i].inputs]) readers[input]++;
            sources[i] = sources_of(i);
        }
    }

    bool has(int i) const { return sources[i].weights && !outline.nodes[i].is_weight; }

    // By Python, or by a graph that is not being evaluated.
    bool is_held(int i) const { return outline.nodes[i].uses > readers[i]; }

private:
    // The bytes that go into a node.
    struct Sources {
        double weights = 0, others = 0;
    };

    // An adapter's change can be whole, and in a wider dtype than its weight.
    static constexpr double MOST_OTHERS = 2;

    const Outline &outline;
    std::vector<Sources> sources;
    std::vector<long> readers;

    Sources sources_of(int i) const {
        const Entry &node = outline.nodes[i];
        double bytes = node.nbytes();
        if (node.is_weight) return {bytes, 0};
        if (!node.operation) return {0, bytes};
        const Operation &operation = *node.operation;
        if (node.is_traced || operation.traits.repeats == Repeats::communicates) {
            return {0, HUGE_VAL};
        }
        auto inputs = outline[node.inputs];
        if (operation.on_cpu == rules::first_inputs)
            return sources[inputs[position_of(outline, i)]];
        Sources sum;
        for (int64_t input : inputs) {
            sum.weights += sources[input].weights;
            sum.others += sources[input].others;
        }
        bool picks = operation.cut == cuts::gather && !is_fixed_row(outline, node) &&
                     node.size < input_of(outline, node, 0).size;
        bool uses_them = operation.traits.products || picks || operation.on_cpu == rules::alias;
        if (uses_them || !sum.weights || sum.others > MOST_OTHERS * sum.weights) {
            return {0, sum.weights + sum.others};
        }
        // A bias that is spread over a batch still weighs little beside that batch.
        if (operation.on_cpu == rules::broadcast) return sum;
        return {bytes, sum.others * bytes / sum.weights};
    }
};

}  // namespace offload
