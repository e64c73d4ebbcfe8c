// Folding: turning a node into a stub without computing it. That works for a view of a weight, and
// for a copy whose bytes already lie in files, as those of a stack of experts do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "derived.h"
#include "mlx/ops.h"

namespace offload {

// Whether the operation can share its input's buffer.
inline bool may_be_view(const Entry &node) {
    using namespace rules;
    const Rule views[] = {first_inputs, broadcast,   transpose,  slice,     split,
                          reshape,      reinterpret, as_strided, contiguous};
    return node.operation && std::ranges::count(views, node.operation->on_cpu);
}

class Folding {
public:
    // With `for_good`, a copy gets a tensor of its own, as it would have a buffer of its own.
    // Otherwise the stubs serve one evaluation, and must name the tensors that later ones will.
    Folding(const Outline &outline, const Arrays &arrays, const std::vector<int> &order,
            bool for_good)
        : outline(outline), for_good(for_good), weights(order.size()) {
        for (const mx::array *array : arrays) nodes.push_back(*array);
        may_skip_waits = std::ranges::none_of(outline.nodes, [](const Entry &node) {
            return node.operation && node.operation->traits.repeats == Repeats::communicates;
        });
        for (int i : order) {
            if (!weights[i]) find(i);
        }
    }

    bool is_possible(int i) const { return weights[i].has_value(); }
    const mx::array &node(int i) const { return nodes[i]; }

    // `Depends` passes each input on to one output, so those that are no weights stay together.
    void fold(int i) {
        if (weight_of(nodes[i])) return;
        std::vector<mx::array> outputs = nodes[i].outputs(), inputs = nodes[i].inputs(), rest;
        auto primitive = nodes[i].primitive_ptr();
        nodes[i].detach();
        for (size_t k = outputs.size(); k--;) {
            if (const std::optional<Weight> &weight = weights[output(i, k)]) {
                make_stub(outputs[k], *weight);
                if (outline.nodes[i].operation->name == "Depends") inputs.erase(inputs.begin() + k);
            } else {
                rest.insert(rest.begin(), outputs[k]);
            }
        }
        for (size_t k = 0; k < rest.size(); k++) {
            std::vector<mx::array> siblings = rest;
            siblings.erase(siblings.begin() + k);
            rest[k].primitive_ptr() = primitive;
            rest[k].inputs() = inputs;
            rest[k].set_siblings(std::move(siblings), k);
        }
    }

private:
    const Outline &outline;
    const bool for_good;
    bool may_skip_waits;
    std::vector<mx::array> nodes;
    std::vector<std::optional<Weight>> weights;

    int output(int i, size_t k) const {
        return outline.nodes[i].outputs.length ? outline[outline.nodes[i].outputs][k] : i;
    }

    void find(int i) {
        const Entry &node = outline.nodes[i];
        if (node.is_weight) weights[i] = *weight_of(nodes[i]);
        if (!node.operation || !node.size || node.is_traced || !node.inputs.length) return;
        auto inputs = outline[node.inputs];
        Rule rule = node.operation->on_cpu;
        if (rule == rules::first_inputs) {
            if (inputs.size() == 1 || may_skip_waits) {
                weights[i] = weights[inputs[position_of(outline, i)]];
            }
            return;
        }
        if (!weights[inputs[0]]) return;
        const Weight &first = *weights[inputs[0]];
        bool is_in_rows = first.placement.flags.row_contiguous;
        // Only for such an input is it sure that the other rules copy nothing.
        bool is_view =
            is_in_rows || rule == rules::transpose || rule == rules::slice ||
            rule == rules::split || rule == rules::broadcast || node.operation->name == "Squeeze" ||
            node.operation->name == "ExpandDims" ||
            (rule == rules::reinterpret && node.itemsize == input_of(outline, node, 0).itemsize);
        if (rule == rules::contiguous) {
            bool is_whole = first.tensor->bytes <= size_t(node.nbytes() + DONATION_SLACK);
            if (is_in_rows) weights[i] = is_whole || !for_good ? first : joined(i);
        } else if (may_be_view(node) && is_view) {
            view(i, first);
        } else if (rule == rules::reshape) {
            weights[i] = reshaped(i, first);
        } else if (rule == rules::concatenate && node.has_settings && !outline[node.details][0]) {
            if (for_good) weights[i] = joined(i);
        } else if (is_fixed_row(outline, node) && is_in_rows) {
            weights[i] = row(i, first);
        }
    }

    // MLX itself says how the view lies, by running it on an input that has no memory.
    void view(int i, const Weight &source) {
        const mx::array &input = nodes[i].inputs()[0];
        mx::array nothing({mx::allocator::Buffer(nullptr), nullptr}, {}, mx::uint8);
        std::vector<mx::array> inputs = {mx::array(input.shape(), input.dtype(), nullptr, {})},
                               made;
        source.placement.apply(inputs[0], nothing);
        for (const mx::array &each : nodes[i].outputs()) {
            if (!each.size()) return;
            made.emplace_back(each.shape(), each.dtype(), nullptr, std::vector<mx::array>());
        }
        nodes[i].primitive().eval_cpu(inputs, made);
        for (size_t k = 0; k < made.size(); k++) {
            Span span = Placement::of(made[k]).span(made[k]);
            if (span.start > source.tensor->bytes ||
                span.bytes > source.tensor->bytes - span.start) {
                return;  // Only `as_strided` can reach past its input.
            }
            weights[output(i, k)].emplace(source.tensor, Placement::of(made[k]), made[k]);
        }
    }

    // Of a weight that does not lie in rows. MLX might copy that, so it cannot be asked.
    std::optional<Weight> reshaped(int i, const Weight &source) const {
        using settings::dims;
        Placement placement = source.placement;
        auto strides = rules::reshaped(dims(nodes[i].inputs()[0].shape()), dims(placement.strides),
                                       dims(nodes[i].shape()));
        if (!strides) return {};
        placement.strides = mx::Strides(strides->begin(), strides->end());
        return Weight(source.tensor, placement, nodes[i]);
    }

    // The inputs, one after the other.
    std::optional<Weight> joined(int i) const {
        Extents extents;
        for (int64_t input : outline[outline.nodes[i].inputs]) {
            const std::optional<Weight> &part = weights[input];
            if (!part || !part->placement.flags.row_contiguous || part->tensor->extents.empty()) {
                return {};
            }
            append_part(extents, part->tensor->extents, part->span.start, part->span.bytes);
        }
        return Weight::in_files(std::move(extents), nodes[i]);
    }

    std::optional<Weight> row(int i, const Weight &table) const {
        const mx::array &whole = nodes[i].inputs()[0], &index = nodes[i].inputs()[1];
        bool is_known = index.itemsize() == 4 && index.status() == mx::array::available;
        int64_t place = is_known ? *index.data<int32_t>() : -1, bytes = nodes[i].nbytes();
        if (place < 0 || place >= whole.shape(0) ||
            size_t(bytes * whole.shape(0)) != whole.nbytes()) {
            return {};
        }
        Placement placement = Placement::dense(nodes[i]);
        placement.offset = table.placement.offset + place * bytes;
        if (!for_good) return Weight(table.tensor, placement, nodes[i]);
        if (table.tensor->extents.empty()) return {};
        return Weight::in_files(part_of(table.tensor->extents, placement.offset, bytes), nodes[i]);
    }
};

}  // namespace offload
