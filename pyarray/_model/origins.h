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

struct Origin {
    PyObject *stack = nullptr;  // Borrowed.
    bool is_backward = false;   // Whether `grad` made the node, to compute a gradient.
    bool is_loaded = false;
};

// Whether a compiled function returned an array that it was given, as it does a frozen weight.
inline bool is_passed_on(const mx::array &array, OriginKind kind) {
    bool is_compiled = kind == ORIGIN_COMPILED || kind == ORIGIN_COMPILED_IN_MODULE;
    return is_compiled && (!is_pending(array) || offload::weight_of(array));
}

class Origins {
public:
    // Takes a reference to the stack.
    void note(const mx::array &result, PyObject *stack, OriginKind kind) {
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

    // The borrowed stack that first made each array, or null.
    std::vector<PyObject *> of(const Arrays &arrays) const {
        const auto first = first_entries();
        std::vector<PyObject *> stacks;
        for (const mx::array *array : arrays) {
            auto found = first.find(node_of(*array).get());
            if (found == first.end()) found = first.find(identity_of(*array).get());
            stacks.push_back(found == first.end() ? nullptr : found->second->stack);
        }
        return stacks;
    }

    // A node that MLX made inside an operation has that operation's stack. One of a backward pass has
    // that of the forward operation that it came from. Under `compile`, a replayed node has that of
    // the trace, and a fused one that of a neighbour.
    std::vector<Origin> of(const Graph &graph, const std::vector<int> &order) const {
        const auto first = first_entries();
        std::vector<const Entry *> own(graph.nodes.size());
        for (auto [address, i] : graph.index) {
            if (auto found = first.find(address); found != first.end()) {
                own[i] = earlier(own[i], found->second);
            }
        }
        bool has_replays = false;
        for (size_t i = 0; i < own.size(); i++) {
            auto traced = first.find(graph.nodes[i].primitive);
            if (traced != first.end()) own[i] = traced->second;
            has_replays |= traced != first.end();
            if (graph.nodes[i].original >= 0) own[i] = own[graph.nodes[i].original];
        }
        const std::vector<const Entry *> calls = calls_of(graph, order, own);
        std::vector<Origin> found(own.size());
        for (size_t i = 0; i < found.size(); i++) {
            if (!calls[i]) continue;
            OriginKind kind = calls[i]->kind;
            bool is_gradient = kind == ORIGIN_GRADIENT || kind == ORIGIN_TRACED_GRADIENT;
            // The line of a transform's call says nothing of one node in it.
            bool is_vague = is_gradient || (kind == ORIGIN_COMPILED && has_replays);
            bool is_loaded = own[i] && kind == ORIGIN_LOADED;
            found[i] = {is_vague && graph.nodes[i].operation ? nullptr : calls[i]->stack,
                        is_gradient, is_loaded};
        }
        for (int first_output : order) {
            for (int i : graph.outputs(first_output)) {
                if (!found[i].stack) found[i].stack = stack_of_inputs(graph, i, found);
            }
        }
        for (auto first_output = order.rbegin(); first_output != order.rend(); first_output++) {
            for (int i : graph.outputs(*first_output)) {
                if (!found[i].stack && calls[i]) found[i].stack = calls[i]->stack;
                for (int j : graph.nodes[i].inputs) {
                    if (!found[j].stack && graph.nodes[j].operation) found[j].stack = found[i].stack;
                }
            }
        }
        return found;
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

    std::unordered_map<const void *, const Entry *> first_entries() const {
        std::unordered_map<const void *, const Entry *> first;
        for (const Entry &entry : entries) first.try_emplace(entry.address, &entry);
        return first;
    }

    // Entries are in the order of their births. Either can be null.
    static const Entry *earlier(const Entry *one, const Entry *other) {
        return !one || (other && other < one) ? other : one;
    }

    // The call that made each node. A node that Python never saw was made by the earliest call whose
    // result needs it: an operation comes before the `grad` that also reads its inner nodes.
    static std::vector<const Entry *> calls_of(const Graph &graph, const std::vector<int> &order,
                                               const std::vector<const Entry *> &own) {
        std::vector<const Entry *> calls = own;
        for (auto i = order.rbegin(); i != order.rend(); i++) {
            const Entry *call = nullptr;
            for (int j : graph.outputs(*i)) call = earlier(call, calls[j]);
            for (int j : graph.outputs(*i)) calls[j] = own[j] ? own[j] : call;
            // A checkpoint's repeated work waits for the backward pass, and did not make it.
            if (graph.nodes[*i].operation->name == "Depends") continue;
            for (int j : graph.nodes[*i].inputs) {
                if (!own[j] && graph.nodes[j].operation) calls[j] = earlier(calls[j], call);
            }
        }
        return calls;
    }

    // That of an input from the forward pass, or of a transpose of one, or else of any other.
    static PyObject *stack_of_inputs(const Graph &graph, int node,
                                     const std::vector<Origin> &origins) {
        PyObject *found = nullptr;
        for (int input : graph.nodes[node].inputs) {
            if (!origins[input].stack || !graph.nodes[input].operation) continue;
            const Node &its = graph.nodes[input];
            int source = its.operation->cut == cuts::transpose ? its.inputs[0] : input;
            if (!origins[source].is_backward) return origins[input].stack;
            found = origins[input].stack;
        }
        return found;
    }
};
