// Binding: just before an evaluation, pointing each edge from a stub at a kept copy or at a read.
// To the planner the first is a leaf, and the second a temporary. The stub itself stays pending, so
// an eviction takes data from no array.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "../fit/search.h"
#include "failures.h"
#include "folding.h"
#include "keeping.h"
#include "lookups.h"

namespace offload {

// An evaluated array like the stub, on a buffer that has the weight's tensor from `start` on.
inline mx::array on_buffer(const mx::array &stub, const mx::array &buffer, size_t start) {
    mx::array value(stub.shape(), stub.dtype(), nullptr, {});
    weight_of(stub)->placement.from(start).apply(value, buffer);
    value.set_status(mx::array::available);
    return value;
}

// Calls `visit` with each node that reads a stub, and the edge.
inline void each_edge(const Outline &outline, const Arrays &arrays, auto visit) {
    for (size_t i = 0; i < arrays.size(); i++) {
        auto inputs = outline[outline.nodes[i].inputs];
        for (size_t k = 0; k < inputs.size(); k++) {
            if (!outline.nodes[inputs[k]].is_weight) continue;
            visit(i, const_cast<mx::array &>(arrays[i]->inputs()[k]));
        }
    }
}

// Binds a graph whose weights are all kept. Otherwise it changes nothing, and returns false.
inline bool bind_kept(const Outline &outline, const Arrays &roots) {
    std::optional<Arrays> arrays = arrays_of(outline, roots);
    bool are_kept = arrays && std::ranges::none_of(roots, [](auto *a) { return weight_of(*a); });
    if (!are_kept) return false;
    each_edge(outline, *arrays,
              [&](int, mx::array &edge) { are_kept &= !!weight_of(edge)->kept(); });
    if (!are_kept) return false;
    each_edge(outline, *arrays, [&](int, mx::array &edge) {
        const Weight &weight = *weight_of(edge);
        note_use(*weight.tensor, weight.source());
        edge = on_buffer(edge, *weight.kept(), weight.source().start);
    });
    now++;
    return true;
}

inline Rise rise_beside_weights(const Outline &outline) {
    if (outline.nodes.empty()) return {};
    const Graph graph = graph_of(outline);
    Replay waiting(graph, {.lag = Lag::none, .is_cautious = true, .donates = false});
    waiting.evaluate();
    return {waiting.peak, std::max(waiting.peak, highest_rise_of(graph))};
}

// Evicts for an evaluation, and binds it.
class Binding {
public:
    explicit Binding(const Arrays &roots) : roots(roots) {}

    // Has the graph read only the slices and rows that it needs. Unlike `run`, this can be done
    // beside work in flight, and often leaves only weights that are kept.
    void narrow_only() {
        read_graph();
        fold();
        if (narrow()) watch_reads();
    }

    // No other thread may be evaluating, and no work in flight.
    void run(int64_t budget) {
        const int64_t limit = budget - budget / SPARE_PART;
        read_graph();
        Rise rise;
        int64_t with_all = int64_t(mx::get_active_memory()) - evictable_bytes() + all_bytes;
        bool all_fits = with_all <= limit;
        if (all_fits) all_fits = with_all + (rise = rise_beside_weights(outline)).least <= limit;
        if (!all_fits) fold();
        Spans wanted;
        do {
            if (!all_fits) narrow(), rise = rise_beside_weights(outline);
            find_uses(all_fits);
            wanted = Keeping(uses).make_room(limit, rise);
        } while (!all_fits && has_lost_a_table());
        if (!all_fits && !wanted.empty()) without_gil(mx::clear_cache);
        read_and_keep(wanted);
        if (!wanted.empty()) read_graph();  // Other threads have run.
        bind(all_fits);
    }

private:
    const Arrays &roots;
    Outline outline;
    Arrays arrays;
    Uses uses;
    Spans kept_tables;
    std::shared_ptr<Results> results = std::make_shared<Results>();

    void read_graph() {
        outline = outline_of(roots);
        arrays = *arrays_of(outline, roots);
    }

    // Then a slice reads only its own bytes, and a layer that `mx.checkpoint` passes its weights to
    // need not have them all at once.
    void fold() {
        bool may_fold = false;
        each_edge(outline, arrays, [&](int i, mx::array &) {
            const Entry &reader = outline.nodes[i];
            may_fold |= may_be_view(reader) || is_fixed_row(outline, reader) ||
                        reader.operation->on_cpu == rules::last_inputs;
        });
        if (!may_fold) return;
        {
            const Derived derived(outline);
            Folding folding(outline, arrays, derived.order, false);
            for (int i : derived.order) {
                if (folding.is_possible(i) && !derived.is_held(i)) folding.fold(i);
            }
            for (int i : derived.order) drop_unread_weights(outline.nodes[i], folding.node(i));
        }
        read_graph();
    }

    static void drop_unread_weights(const Entry &entry, mx::array node) {
        Rule rule = entry.operation && !entry.is_traced ? entry.operation->on_cpu : nullptr;
        if (weight_of(node) || (rule != rules::first_inputs && rule != rules::last_inputs)) return;
        std::vector<mx::array> &inputs = node.inputs();
        size_t passed_on = node.siblings().size() + 1;
        auto first = inputs.begin() + (rule == rules::first_inputs ? passed_on : 0);
        auto last = inputs.end() - (rule == rules::last_inputs ? passed_on : 0);
        inputs.erase(std::remove_if(first, last, weight_of), last);
    }

    bool narrow() {
        std::vector<Narrowing> found;
        for (size_t i = 0; outline.has_weights && i < arrays.size(); i++) {
            std::optional<Tables> tables = tables_of(outline, outline.nodes[i]);
            if (!tables || outline.nodes[i].is_traced) continue;
            found.emplace_back(*arrays[i], *tables, results->on_failure());
        }
        bool has_changed = false;
        for (Narrowing &each : found) has_changed |= each.apply();
        found.clear();
        if (has_changed) read_graph();
        return has_changed;
    }

    // A lookup may use a table that is kept, but is no reason to keep it.
    bool only_looks_up(int i, const mx::array &edge) const {
        std::optional<Tables> tables = tables_of(outline, outline.nodes[i]);
        if (!tables || !tables->is_worth_narrowing() || !weight_of(edge)->kept()) return false;
        size_t place = &edge - arrays[i]->inputs().data();
        return tables->first <= place && place < tables->end;
    }

    bool has_lost_a_table() const {
        return std::ranges::any_of(kept_tables,
                                   [](auto &it) { return !it.first->kept(it.second); });
    }

    void find_uses(bool all_fits) {
        uses.clear();
        kept_tables.clear();
        std::vector<int64_t> together(arrays.size());
        each_edge(outline, arrays, [&](int i, mx::array &edge) {
            together[i] += allocated_for(weight_of(edge)->source().bytes);
        });
        each_edge(outline, arrays, [&](int i, mx::array &edge) {
            const Weight &weight = *weight_of(edge);
            Span span = all_fits ? weight.tensor->whole() : weight.source();
            if (!all_fits && only_looks_up(i, edge)) {
                return void(kept_tables.emplace_back(weight.tensor, span));
            }
            int64_t &most = uses[{weight.tensor, span}];
            most = std::max({most, together[i], int64_t(1)});
            // Steps of the golden ratio spread the weights that are read evenly among those that
            // are kept, so that there is always work to do beside a read.
            static uint32_t latest;
            uint32_t &priority = weight.tensor->parts[span].priority;
            if (!priority) priority = latest += 0x9E3779B9;
        });
    }

    void bind(bool all_fits) {
        for (auto &[use, _] : uses) {
            auto &[tensor, span] = use;
            note_use(*tensor, tensor->kept(tensor->whole()) ? tensor->whole() : span);
        }
        now += !uses.empty();
        std::map<Spans::value_type, std::pair<mx::array, mx::array>> reads;  // A stub and its read.
        each_edge(outline, arrays, [&](int i, mx::array &edge) {
            const Weight &weight = *weight_of(edge);
            if (weight.kept()) {
                edge = on_buffer(edge, *weight.kept(), weight.source().start);
                return;
            }
            auto found = reads.find({weight.tensor, weight.span});
            if (found == reads.end()) {
                std::pair both(edge, read_of(edge, *arrays[i]));
                found = reads.emplace(std::pair(weight.tensor, weight.span), both).first;
            }
            auto &[stub, read] = found->second;
            edge = stub.id() == edge.id() ? read : alias_of(read, stub, edge, *arrays[i]);
        });
        if (all_fits && reads.empty()) return;
        reads.clear();
        read_graph();
        watch_reads();
    }

    mx::array read_of(const mx::array &stub, const mx::array &reader) const {
        auto &[tensor, placement, span] = *weight_of(stub);
        auto read = std::make_shared<Read>(
            stream_to_read_for(reader), stub.shape(), placement.from(span.start),
            part_of(tensor->extents, span.start, span.bytes), span.bytes, results->on_failure());
        return {stub.shape(), stub.dtype(), read, {}};
    }

    // The value of `wanted`, from the read that was made for another stub of the same span.
    static mx::array alias_of(const mx::array &read, const mx::array &stub, const mx::array &wanted,
                              const mx::array &reader) {
        Placement placement = weight_of(wanted)->placement.from(weight_of(stub)->placement.offset);
        auto alias =
            std::make_shared<Alias>(reader.primitive().stream(), wanted.shape(), placement);
        return {wanted.shape(), wanted.dtype(), alias, {read}};
    }

    // A file that has already changed raises here, before anything is computed from it.
    void watch_reads() const {
        results->find(outline, arrays);
        std::set<File *> files;
        for (const mx::array *array : arrays) {
            const FromFiles *read = pending_as<Read>(*array);
            if (!read && !(read = pending_as<ReadRows>(*array))) continue;
            for (const Extent &extent : read->extents) files.insert(extent.file.get());
        }
        for (File *file : files) file->check();
    }
};

// Makes ordinary arrays of the roots that are stubs. If they do not fit the budget, and it may not
// go over, it does nothing and returns the bytes that they need.
inline int64_t expose_roots(const Arrays &roots, int64_t budget, bool may_go_over) {
    std::vector<mx::array> stubs, protected_copies;
    std::set<Spans::value_type> missing;
    int64_t needed = 0;
    for (const mx::array *root : roots) {
        const Weight *weight = weight_of(*root);
        if (!weight) continue;
        stubs.push_back(*root);
        const std::shared_ptr<Tensor> &tensor = weight->tensor;
        if (const mx::array *kept = tensor->kept(tensor->whole())) {
            protected_copies.push_back(on_buffer(*root, *kept, 0));
        } else if (missing.emplace(tensor, tensor->whole()).second) {
            needed += allocated_for(tensor->bytes);
        }
    }
    if (needed) {
        Keeping({}).make_room(budget - budget / SPARE_PART, {needed, needed});
        if (!may_go_over && int64_t(mx::get_active_memory()) + needed > budget) return needed;
        read_and_keep({missing.begin(), missing.end()});
    }
    for (mx::array &stub : stubs) {
        if (!weight_of(stub)) continue;
        expose(*weight_of(stub), stub);
        stub.set_status(mx::array::available);
        stub.detach();
    }
    return 0;
}

}  // namespace offload
