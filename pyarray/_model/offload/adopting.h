// Adopting: making weights of the derived arrays that the program holds. Evaluating such an array
// as usual would leave it in memory for good.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "folding.h"

namespace offload {

// Folds what it can, and returns the nodes to compute next: one for each group of siblings, and
// none that needs another. Once those are adopted, call it again. It returns nothing if all is
// done.
inline std::optional<std::vector<mx::array>> fold_held(const Outline &outline,
                                                       const Arrays &roots) {
    const Derived derived(outline);
    const std::vector<int> &order = derived.order;
    std::vector<bool> is_wanted(order.size()), is_computed(order.size());
    for (int i : order) is_wanted[i] = derived.has(i) && derived.is_held(i);
    if (!std::ranges::count(is_wanted, true)) return {};
    std::optional<Arrays> arrays = arrays_of(outline, roots);
    if (!arrays) return {};
    Folding folding(outline, *arrays, order, true);
    bool has_changed = false;
    for (auto i = order.rbegin(); i != order.rend(); ++i) {
        if (!is_wanted[*i]) continue;
        const Entry &node = outline.nodes[*i];
        auto inputs = outline[node.inputs];
        // Views must share the tensor of what they look at, so that is adopted in their place.
        int source =
            may_be_view(node) ? inputs[std::min(position_of(outline, *i), inputs.size() - 1)] : -1;
        if (folding.is_possible(*i)) {
            folding.fold(*i);
            has_changed = true;
            if (source >= 0 && derived.has(source)) is_wanted[source] = true;
        } else if (source >= 0 && !folding.is_possible(source)) {
            is_wanted[source] = true;
        } else {
            bool only_waits = node.operation->on_cpu == rules::first_inputs;
            is_computed[*i] = size_t(node.nbytes()) >= SMALL_BYTES && !only_waits;
        }
    }
    std::vector<mx::array> ready;
    std::vector<bool> must_wait(order.size());
    for (int i : order) {
        for (int64_t input : outline[outline.nodes[i].inputs]) {
            if (must_wait[input] || is_computed[input]) must_wait[i] = true;
        }
        if (!is_computed[i] || must_wait[i]) continue;
        ready.push_back(folding.node(i));
        for (int64_t sibling : outline[outline.nodes[i].outputs]) must_wait[sibling] = true;
    }
    return has_changed || !ready.empty() ? std::optional(ready) : std::nullopt;
}

// The tensor with a kept part that the value turned out to be a view of, if there is one. It moves
// the placement from that part to the tensor.
inline std::shared_ptr<Tensor> tensor_under(const mx::array &value, Placement &placement) {
    for (std::shared_ptr<Tensor> &tensor : Tensor::in_memory()) {
        for (auto &[span, part] : tensor->parts) {
            if (!part.kept || part.kept->data_shared_ptr() != value.data_shared_ptr()) continue;
            placement.offset += span.start;
            return tensor;
        }
    }
    return nullptr;
}

// Makes weights of a pending node and its siblings. `values` are evaluated copies of them.
inline void adopt(mx::array node, const std::vector<mx::array> &values) {
    if (!is_pending(node) || weight_of(node)) return;
    std::vector<mx::array> outputs = node.outputs();
    node.detach();
    for (size_t k = 0; k < outputs.size(); k++) {
        const mx::array &value = values.at(k);
        Placement placement = Placement::of(value);
        std::shared_ptr<Tensor> tensor;
        if (value.data_shared_ptr().use_count() > 1) tensor = tensor_under(value, placement);
        if (!tensor) {
            Span span = placement.span(value);
            tensor = std::make_shared<Tensor>(span.start + span.bytes, Extents());
            mx::array buffer({}, mx::uint8, nullptr, {});
            Placement{0, {}, {true, true, true}, 1}.apply(buffer, value);
            tensor->keep(tensor->whole(), buffer);
            tensor->parts.at(tensor->whole()).last_use = now;
        }
        make_stub(outputs[k], Weight(tensor, placement, value));
    }
}

}  // namespace offload
