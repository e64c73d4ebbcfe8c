// Leaving an array pending although an evaluation needs its value. The array gets a copy of the
// last part of its graph, so the evaluation's own node has no holder, and can be computed in
// pieces.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "../lineage.h"
#include "../offload/derived.h"
#include "rewiring.h"

class Postponed {
public:
    int64_t kept_bytes = 0;  // What the copy keeps alive.

    // Nothing if the array is no inner node that only its Python object holds, or if no copy would
    // keep less memory alive than the array takes.
    static std::optional<Postponed> of(const Outline &outline, const mx::array &array) {
        auto entry = std::ranges::find(outline.nodes, node_of(array).get(), &NodeFacts::address);
        if (entry == outline.nodes.end() || !entry->operation) return {};
        int node = entry - outline.nodes.begin();
        long readers = 0;
        for (const Outline::Entry &each : outline.nodes) {
            readers += std::ranges::count(outline[each.inputs], node);
        }
        if (!readers || entry->uses != readers + 1) return {};
        // Where a copy ends at a node, that is made whole. So the first try copies everything. That
        // would keep all of a model's weights alive, and then a later try ends at a hidden state.
        for (int64_t share : {NEVER, int64_t(64), int64_t(16), int64_t(4)}) {
            Postponed found(outline, node, entry->nbytes() / share);
            if (found.has_loans) return {};
            if (found.kept_bytes < entry->nbytes()) return found;
        }
        return {};
    }

    // Changes the outline as giving the array its copy would change the graph.
    void apply_to(Outline &changed) const {
        changed.nodes[node].uses--;
        for (int i : kept) changed.nodes[i].uses++;
    }

    // Returns the copy, given the array of each node.
    mx::array copy(const Arrays &arrays) const {
        std::unordered_map<int64_t, mx::array> made;
        for (int i : kept) made.emplace(i, *arrays[i]);
        for (int i : offload::inputs_first(*outline)) {
            if (!copied.contains(i) || made.contains(i)) continue;
            const Outline::Entry &entry = outline->nodes[i];
            Handles inputs;
            for (int64_t input : (*outline)[entry.inputs]) inputs.push_back(made.at(input));
            Handles outputs = again(*arrays[i], inputs);
            for (size_t k = 0; k < outputs.size(); k++) {
                made.emplace(entry.outputs.length ? (*outline)[entry.outputs][k] : i, outputs[k]);
            }
        }
        return made.at(node);
    }

private:
    const Outline *outline;
    int node;
    std::unordered_set<int> copied, kept;
    bool has_loans =
        false;  // Whether an input's memory is another framework's, which may change it.

    // Copies the views, and the operations whose results have at least `least_bytes`.
    Postponed(const Outline &graph, int node, int64_t least_bytes) : outline(&graph), node(node) {
        std::unordered_set<int> buffers;
        for (std::vector<int> unread = {node}; !unread.empty();) {
            int i = unread.back();
            unread.pop_back();
            if (copied.contains(i) || kept.contains(i)) continue;
            const Outline::Entry &entry = graph.nodes[i];
            const Operation *operation = entry.operation;
            if (operation && is_repeatable(entry) &&
                (entry.nbytes() >= least_bytes || only_rearranges(*operation))) {
                copied.insert(i);
                for (int64_t input : graph[entry.inputs]) unread.push_back(input);
                continue;
            }
            kept.insert(i);
            if (operation || entry.is_weight) {
                kept_bytes += entry.nbytes();
            } else if (buffers.insert(entry.buffer).second) {
                kept_bytes += graph.buffers[entry.buffer].bytes;
                has_loans |= entry.size && !graph.buffers[entry.buffer].bytes;
            }
        }
    }

    static bool is_repeatable(const Outline::Entry &entry) {
        Repeats repeats = entry.operation->traits.repeats;
        bool is_known = entry.on_gpu ? entry.operation->on_metal : entry.operation->on_cpu;
        bool is_exact = repeats == Repeats::always || (repeats == Repeats::on_cpu && !entry.on_gpu);
        return is_known && is_exact;
    }
};
