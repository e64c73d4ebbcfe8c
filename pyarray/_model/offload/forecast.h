// What an evaluation would need and read if its weights were offloaded. This changes no graph.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "folding.h"
#include "keeping.h"
#include "lookups.h"

namespace offload {

struct Needs {
    Outline work;             // The graph with its weights as leaves. It may have no roots.
    int64_t weights = 0;      // All that it has, whether it uses them or only loads them.
    int64_t converting = 0;   // The most that computing one derived weight takes.
    int64_t dense = 0;        // The weights that it uses whole, but for tables.
    int64_t dense_reads = 0;  // The same, counted again for each operation that uses them.
    int64_t fresh = 0;        // Those of them that the evaluation before did not use.
    int64_t tables = 0;       // What it reads of the tables that it needs most of.
    int64_t rows = 0;         // What it reads of the other tables.
    int64_t together = 0, tables_together = 0;  // The most that one operation needs.
    double arithmetic = 0;
    bool has_experts = false;  // Whether it picks some of a table of matrices to multiply by.
};

class Forecast {
public:
    // The array would be a weight.
    void note(const mx::array &array) {
        if (array.nbytes() >= SMALL_BYTES) known[node_of(array).get()].node = node_of(array);
    }

    void forget(const mx::array &array) { known.erase(node_of(array).get()); }

    void forget_dead() {
        std::erase_if(known, [](const auto &each) { return each.second.node.expired(); });
    }

    int64_t resident_bytes() {
        forget_dead();
        int64_t total = evictable_bytes();
        AddressTable buffers;
        int count = 0;
        for (auto &[_, each] : known) {
            std::optional<mx::array> array = array_of(each.node);
            const void *data =
                array && !is_pending(*array) ? array->data_shared_ptr().get() : nullptr;
            if (!data || buffers.find_or_add(data, count) != count) continue;
            total += array->buffer_size();
            count++;
        }
        return total;
    }

    // The same for two graphs that have the same weights.
    uint64_t key_of(const Outline &outline) const {
        uint64_t key = 0;
        for (const Entry &node : outline.nodes) {
            if (node.inputs.length || size_t(node.nbytes()) < SMALL_BYTES) continue;
            if (node.is_weight || known.contains(node.address))
                key = 31 * key + uintptr_t(node.address);
        }
        return key;
    }

    // Call this before the evaluation. What it derives from weights counts as weights from then on.
    Needs of(const Outline &outline, const Arrays &roots) {
        Needs needs = {outline};
        Outline &work = needs.work;
        for (size_t i = 0; i < work.nodes.size(); i++) {
            if (known.contains(work.nodes[i].address)) make_weight(work, i);
            if (work.nodes[i].is_weight) needs.weights += work.nodes[i].nbytes();
        }
        if (!work.has_weights) return needs;
        const Derived derived(work);
        std::vector<int64_t> to_make(work.nodes.size());
        std::vector<int> adopted;
        for (int i : derived.order) {
            if (!derived.has(i)) continue;
            to_make[i] = bytes_to_make(work, work.nodes[i], to_make);
            bool is_large = size_t(work.nodes[i].nbytes()) >= SMALL_BYTES;
            if (derived.is_held(i) && is_large) adopted.push_back(i);
        }
        std::optional<Arrays> arrays = adopted.empty() ? std::nullopt : arrays_of(outline, roots);
        for (int i : adopted) {
            needs.converting = std::max(needs.converting, to_make[i]);
            if (arrays && !outline.has_weights) note(*(*arrays)[i]);
            make_weight(work, i);
        }
        std::erase_if(work.roots, [&](int i) { return work.nodes[i].is_weight; });
        count_uses(needs, derived.order);
        return needs;
    }

private:
    struct Known {
        std::weak_ptr<void>
            node;  // It keeps no data alive, and keeps its address from being reused.
        int64_t last_use = -1;
    };

    std::unordered_map<const void *, Known> known;
    int64_t clock = 0;

    static void make_weight(Outline &work, int i) {
        Entry &node = work.nodes[i];
        node.is_weight = work.has_weights = true;
        if (!std::exchange(node.operation, nullptr)) return;
        Layout layout = dense(Dims(work[node.shape].begin(), work[node.shape].end()));
        node.layout = layout;
        node.inputs = node.outputs = {};
        node.has_settings = false;
        node.details = {uint32_t(work.numbers.size()), node.shape.length};
        work.numbers.insert(work.numbers.end(), layout.strides.begin(), layout.strides.end());
        node.buffer = work.buffers.size();
        work.buffers.push_back({0, NEVER / 2, i, node.address});
    }

    // Each input may be copied once, and is there while the others are made.
    static int64_t bytes_to_make(const Outline &work, const Entry &node,
                                 const std::vector<int64_t> &to_make) {
        int64_t inputs = 0, deepest = 0;
        for (int64_t input : work[node.inputs]) {
            inputs += work.nodes[input].nbytes();
            deepest = std::max(deepest, to_make[input] - work.nodes[input].nbytes());
        }
        Rule rule = node.operation->on_cpu;
        if (may_be_view(node) && rule != rules::reshape && rule != rules::contiguous) {
            return to_make[work[node.inputs][0]];
        }
        int64_t outputs = node.nbytes();
        for (int64_t sibling : work[node.outputs]) outputs += work.nodes[sibling].nbytes();
        return inputs + std::max(deepest, inputs + outputs);
    }

    void count_uses(Needs &needs, const std::vector<int> &order) {
        const Outline &work = needs.work;
        struct Use {
            int64_t whole = 0, rows = 0;
        };
        std::vector<int> under(order.size(), -1);  // The weight that a node is, or is a view of.
        std::vector<Use> uses(order.size());
        std::vector<bool> is_needed(order.size());
        for (int root : work.roots) is_needed[root] = true;
        for (auto i = order.rbegin(); i != order.rend(); ++i) {
            if (!is_needed[*i]) continue;
            for (int64_t input : work[work.nodes[*i].inputs]) is_needed[input] = true;
        }
        for (int i : order) {
            const Entry &node = work.nodes[i];
            auto inputs = work[node.inputs];
            if (node.is_weight) under[i] = i;
            if (!is_needed[i] || !node.operation) continue;
            if (may_be_view(node)) {
                under[i] = under[inputs[std::min(position_of(work, i), inputs.size() - 1)]];
                continue;
            }
            std::optional<Tables> tables = tables_of(work, node);
            int64_t together = 0;
            for (size_t k = 0; k < inputs.size() && node.operation->on_cpu != rules::last_inputs;
                 k++) {
                int weight = under[inputs[k]];
                if (weight < 0) continue;
                int64_t bytes = work.nodes[weight].nbytes();
                bool is_table = tables && tables->first <= k && k < tables->end;
                if (is_table && tables->is_worth_narrowing())
                    bytes = bytes / tables->rows * tables->picks;
                (is_table ? uses[weight].rows : uses[weight].whole) += bytes;
                together += allocated_for(bytes);
            }
            if (!together) continue;
            needs.together = std::max(needs.together, together);
            if (tables) needs.tables_together = std::max(needs.tables_together, together);
            needs.has_experts |= tables && tables->first && tables->is_worth_narrowing();
            needs.arithmetic += products_of(work, node);
        }
        bool has_used = false;
        for (int i : order) {
            int64_t bytes = work.nodes[i].nbytes();
            if (uses[i].whole) {
                needs.dense += allocated_for(bytes);
                needs.dense_reads += uses[i].whole;
                auto found = known.find(work.nodes[i].address);
                bool is_known = found != known.end();
                if (!is_known || std::exchange(found->second.last_use, clock + 1) != clock) {
                    needs.fresh += bytes;
                }
                has_used = true;
            } else {
                (2 * uses[i].rows < bytes ? needs.rows : needs.tables) += uses[i].rows;
            }
        }
        clock += has_used;
    }

    static double products_of(const Outline &work, const Entry &node) {
        if (!node.operation->traits.products) return 0;
        if (node.operation->cut != cuts::convolution) {
            auto shape = work[input_of(work, node, 0).shape];
            return double(node.size) * (shape.empty() ? 1 : shape.back());
        }
        const Entry &kernels = input_of(work, node, 1);
        return double(node.size) * kernels.size / std::max<int64_t>(1, work[kernels.shape][0]);
    }
};

}  // namespace offload
