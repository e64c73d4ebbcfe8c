// Where each node of a graph was made. Most nodes outlive their Python objects, and so the probe's
// records of those.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <unordered_map>
#include <vector>

#include "../_probe/origin.h"
#include "reader.h"

class Origins {
public:
    // Takes a reference to the stack.
    void note(PyObject *array, PyObject *stack, OriginKind kind) {
        const mx::array &result = unwrap(array);
        bool is_traced = kind == ORIGIN_TRACED || kind == ORIGIN_TRACED_GRADIENT;
        std::shared_ptr<void> made = identity_of(result);
        if (is_traced && result.has_primitive()) made = result.primitive_ptr();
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

    // Until the entries of an evaluation's nodes go, their memory lies between that of the next
    // graph's nodes, which slows building and reading it. But explaining a peak needs them.
    void tidy_at_next_birth(bool is_safe) {
        bool is_worth_it = entries.size() >= kept + kept / 4 + YOUNG;
        tidy_at = is_safe && is_worth_it ? 0 : std::max(LEAST, 2 * kept);
    }

    void forget(bool all) {
        std::vector<PyObject *> stacks;
        std::erase_if(entries, [&](const Entry &entry) {
            bool goes = all || entry.identity.expired();
            if (goes) stacks.push_back(entry.stack);
            return goes;
        });
        kept = entries.size();
        tidy_at = std::max(LEAST, 2 * kept);
        for (PyObject *stack : stacks) Py_DECREF(stack);  // Last, since it can run Python code.
    }

    // A borrowed stack for each node, or null. A node that MLX made inside an operation has that
    // operation's. One of a backward pass has that of the forward operation that it came from.
    // Under `compile`, a replayed node has that of the trace, and a fused one that of a neighbour.
    std::vector<PyObject *> of(const Graph &graph, const std::vector<int> &order) const {
        std::unordered_map<const void *, const Entry *> first;
        for (const Entry &entry : entries) first.try_emplace(entry.address, &entry);
        std::vector<const Entry *> own(graph.nodes.size());
        for (auto [address, i] : graph.index) {
            auto found = first.find(address);
            if (found != first.end() && (!own[i] || found->second < own[i])) own[i] = found->second;
        }
        std::vector<PyObject *> stacks(graph.nodes.size());
        std::vector<bool> is_of_transform(stacks.size()), is_replayed(stacks.size());
        for (size_t i = 0; i < stacks.size(); i++) {
            auto traced = first.find(graph.nodes[i].primitive);
            if ((is_replayed[i] = traced != first.end())) own[i] = traced->second;
        }
        bool has_replays = std::count(is_replayed.begin(), is_replayed.end(), true);
        for (size_t i = 0; i < stacks.size(); i++) {
            int original = graph.nodes[i].original;
            const Entry *entry = own[original >= 0 ? original : i];
            if (!entry) continue;
            stacks[i] = entry->stack;
            OriginKind kind = entry->kind;
            bool is_gradient = kind == ORIGIN_GRADIENT || kind == ORIGIN_TRACED_GRADIENT;
            is_of_transform[i] = is_gradient || (kind == ORIGIN_COMPILED && has_replays);
        }
        for (int i : order) {
            if (!is_of_transform[i] || graph.nodes[i].operation->name != "Compiled") continue;
            for (int input : graph.nodes[i].inputs) {
                if (is_replayed[input]) stacks[i] = stacks[input];
            }
        }
        auto spread_to_inputs = [&](bool from_transforms) {
            for (auto i = order.rbegin(); i != order.rend(); i++) {
                const Node &node = graph.nodes[*i];
                if (!stacks[*i] || (is_of_transform[*i] && !from_transforms)) continue;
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
    size_t tidy_at = LEAST, kept = 0;  // The second is how many the last tidying left.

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
