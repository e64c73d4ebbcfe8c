// A quick upper bound on how far an evaluation raises memory. It takes nothing to be freed or
// reused, and every input to be copied that a rule might copy. An evaluation whose bound fits a
// budget needs no replay.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>

#include "outline.h"
#include "rules/rules.h"

namespace bound {

// Which of its inputs a rule may copy.
enum class Copies { none, unless_dense, unless_dense_or_transposed };

// The most that a rule allocates, whatever the layouts of its inputs.
struct Most {
    Rule rule;
    bool allocates_outputs = true;
    Copies copies = Copies::none;
    int partial_results = 0;  // Float32 arrays of the output's shape.
};

using namespace rules;

// A graph with any other rule has no bound. Those are rare in the quick steps that need one.
inline const Most TABLE[] = {
    {unary},
    {elementwise},
    {compiled},
    {reshape},
    {broadcast, false},
    {transpose, false},
    {slice, false},
    {split, false},
    {first_inputs, false},
    {last_inputs, false},
    {fresh},
    {placed, false},
    {full},
    {concatenate},
    {pad},
    {slice_update},
    {reinterpret},
    {contiguous},
    {along_rows},
    {in_place},
    {in_any_buffer},
    {sort},
    {reduce_on_cpu, true, Copies::none, 1},
    {from_dense_rows, true, Copies::unless_dense},
    {from_dense_inputs, true, Copies::unless_dense},
    {matmul_on_cpu, true, Copies::unless_dense_or_transposed},
    {addmm_on_cpu, true, Copies::unless_dense_or_transposed},
    {quantized_on_cpu<from_dense_inputs>, true, Copies::unless_dense, 1},
    {quantized_on_cpu<from_dense_matrices>, true, Copies::unless_dense, 1},
    {metal::full},
    {metal::norm},
    {metal::rope},
    {metal::custom_kernel, true, Copies::unless_dense},
    {metal::reduce, true, Copies::unless_dense},
    {metal::scan, true, Copies::unless_dense},
    {metal::sort, true, Copies::none, 6},
    {metal::matmul, true, Copies::unless_dense_or_transposed, 32},
    {metal::quantized_matmul, true, Copies::unless_dense, 33},
    {metal::gather_matmul, true, Copies::unless_dense_or_transposed},
    {metal::gather_quantized, true, Copies::unless_dense, 1},
    {metal::attention, true, Copies::unless_dense, 3 * 1024},
};

// A buffer is rounded up to pages, and can be larger still if it comes from MLX's cache.
inline double padded(double bytes) { return std::min(4 * bytes, bytes + 3 * 16384); }

inline bool is_dense_leaf(const Outline &outline, const Outline::Entry &node) {
    if (node.operation || !node.layout.row) return false;
    auto shape = outline[node.shape], strides = outline[node.details];
    return shape.size() < 2 || (strides.back() == 1 && strides.end()[-2] == shape.back());
}

// As a layer's `weight.T` is.
inline bool is_transposed_dense_leaf(const Outline &outline, const Outline::Entry &node) {
    if (!node.operation || node.operation->on_cpu != transpose || !node.has_settings) return false;
    auto axes = outline[node.details];
    return axes.size() >= 2 && std::min(axes.back(), axes.end()[-2]) == std::ssize(axes) - 2 &&
           is_dense_leaf(outline, outline.nodes[outline[node.inputs][0]]);
}

inline double of_copies(const Outline &outline, const Outline::Entry &node, Copies copies) {
    double bytes = 0;
    for (int64_t i : outline[node.inputs]) {
        const Outline::Entry &input = outline.nodes[i];
        bool is_usable =
            is_dense_leaf(outline, input) || (copies == Copies::unless_dense_or_transposed &&
                                              is_transposed_dense_leaf(outline, input));
        if (!is_usable) bytes += padded(input.nbytes());
    }
    return bytes;
}

// What a GPU's sums allocate that depends on more than the size of their result.
inline double of_long_sums(const Outline &outline, const Outline::Entry &node, Rule rule) {
    if (!node.size || !node.inputs.length) return 0;
    const Outline::Entry &input = outline.nodes[outline[node.inputs][0]];
    // A reduction has at most one partial result, of up to 8 bytes, for every 8 terms.
    if (rule == metal::reduce) return padded(input.size);
    auto terms = [&] { return double(outline[input.shape].back()); };
    auto rows = [&] { return double(node.size / outline[node.shape].back()); };
    if (rule == metal::matmul) return padded(terms() / 4096 * node.size * 4);
    if (rule == metal::gather_matmul || rule == metal::gather_quantized) {
        // A copy of a row for each matrix. Weights with several batch axes may be copied too.
        const Outline::Entry &weights = outline.nodes[outline[node.inputs][1]];
        double copy = weights.operation && weights.shape.length > 3 ? padded(weights.nbytes()) : 0;
        return padded(rows() * terms() * input.itemsize) + copy;
    }
    bool is_split = rule == metal::quantized_matmul && rows() >= metal::FEWEST_MATRIX_ROWS;
    return is_split ? padded(metal::TILES_AT_ONCE * 32 * 32 * 4) : 0;
}

inline std::optional<int64_t> of(const Outline &outline) {
    double total = 0;
    for (const Outline::Entry &node : outline.nodes) {
        if (!node.operation) continue;
        Rule rule = node.on_gpu ? node.operation->on_metal : node.operation->on_cpu;
        const Most *most = std::ranges::find(TABLE, rule, &Most::rule);
        bool lacks_settings = node.operation->read_settings && !node.has_settings;
        if (most == std::end(TABLE) || lacks_settings) return {};
        if (most->allocates_outputs) total += padded(node.nbytes());
        if (rule == placed) total += padded(outline[node.details][0]);
        if (most->copies != Copies::none) total += of_copies(outline, node, most->copies);
        total += most->partial_results * padded(4.0 * node.size);
        if (node.on_gpu) total += of_long_sums(outline, node, rule);
    }
    return total < double(NEVER / 2) ? std::optional<int64_t>(total) : std::nullopt;
}

}  // namespace bound
