// Where each node of a graph was made. Most nodes outlive their Python objects, and so the probe's
// records of those.
#pragma once

#include "../origin.h"
#include "reader.h"

class Origins {
public:
    // Takes a reference to the stack.
    void note(PyObject *array, PyObject *stack, OriginKind kind) {
        std::shared_ptr<void> made = identity_of(unwrap(array));
        entries.push_back({made, made.get(), stack, kind});
        Py_INCREF(stack);
        if (entries.size() >= tidy_at) return forget(false);
        // Most nodes die young, and an entry keeps its node's memory from being used again.
        if (entries.size() <= YOUNG) return;
        auto young = entries.end() - 1 - YOUNG;
        if (!young->identity.expired()) return;
        PyObject *its_stack = young->stack;
        entries.erase(young);
        Py_DECREF(its_stack);
    }

    void forget(bool all) {
        std::vector<PyObject *> stacks;
        std::erase_if(entries, [&](const Entry &entry) {
            bool goes = all || entry.identity.expired();
            if (goes) stacks.push_back(entry.stack);
            return goes;
        });
        tidy_at = std::max(LEAST, 2 * entries.size());
        for (PyObject *stack : stacks) Py_DECREF(stack);  // Last, since it can run Python code.
    }

    // A borrowed stack for each node, or null. A node that MLX made inside an operation has that
    // operation's. One of a backward pass has that of the forward operation that it came from.
    std::vector<PyObject *> of(const Graph &graph, const std::vector<int> &order) const {
        std::vector<PyObject *> stacks(graph.nodes.size());
        std::vector<bool> is_gradient(graph.nodes.size());
        for (const Entry &entry : entries) {
            auto found = graph.index.find(entry.address);
            if (found == graph.index.end() || stacks[found->second]) continue;
            stacks[found->second] = entry.stack;
            is_gradient[found->second] = entry.kind == ORIGIN_GRADIENT;
        }
        for (size_t i = 0; i < stacks.size(); i++) {
            if (int original = graph.nodes[i].original; original >= 0) stacks[i] = stacks[original];
        }
        auto spread_to_inputs = [&](bool from_gradients) {
            for (auto i = order.rbegin(); i != order.rend(); i++) {
                const Node &node = graph.nodes[*i];
                if (!stacks[*i] || (is_gradient[*i] && !from_gradients)) continue;
                for (const auto *group : {&node.inputs, &node.outputs}) {
                    for (int j : *group) {
                        if (!stacks[j] && graph.nodes[j].operation) stacks[j] = stacks[*i];
                    }
                }
            }
        };
        spread_to_inputs(false);
        std::vector<bool> is_backward(graph.nodes.size());
        for (int i : order) {
            is_backward[i] = !stacks[i];
            if (is_backward[i]) stacks[i] = forward_of(graph, i, stacks, is_backward);
        }
        spread_to_inputs(true);
        return stacks;
    }

private:
    // The weak reference keeps no data alive, and keeps the address from being used again.
    struct Entry {
        std::weak_ptr<void> identity;
        const void *address;
        PyObject *stack;
        OriginKind kind;
    };

    static constexpr size_t LEAST = 1024, YOUNG = 4;
    std::vector<Entry> entries;
    size_t tidy_at = LEAST;

    static PyObject *forward_of(const Graph &graph, int node, const std::vector<PyObject *> &stacks,
                                const std::vector<bool> &is_backward) {
        PyObject *found = nullptr;
        for (int input : graph.nodes[node].inputs) {
            if (!stacks[input] || !graph.nodes[input].operation) continue;
            if (!is_backward[input]) return stacks[input];
            found = stacks[input];
        }
        return found;
    }
};
