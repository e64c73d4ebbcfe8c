// How a part of each operation's result is computed from parts of its inputs. Each rule gives
// nothing for a form that it does not know, and that operation is then computed whole.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "metal/convolution.h"
#include "settings.h"

namespace cuts {

using Found = std::optional<Part>;

inline const Dims &shape_of_input(const Graph &graph, const Node &node, size_t i) {
    return graph.nodes[node.inputs.at(i)].shape;
}

// Each element comes from those at the same place in the inputs, but for the `mixed` axes, which
// are needed whole. Shapes line up at their last axes, as in a broadcast.
inline Found aligned(const Graph &graph, const Node &node, Box box, const Dims &mixed) {
    for (int64_t axis : mixed) box.at(axis) = {0, node.shape[axis]};
    Part part = {box};
    for (int input : node.inputs) {
        const Dims &shape = graph.nodes[input].shape;
        if (shape.size() > box.size()) return {};
        Box &needed = part.inputs.emplace_back(whole(shape)).value();
        for (size_t k = 0, axis = box.size() - shape.size(); k < shape.size(); k++, axis++) {
            if (shape[k] == 1 || std::ranges::count(mixed, int64_t(axis))) continue;
            if (shape[k] != node.shape[axis]) return {};
            needed[k] = box[axis];
        }
    }
    return part;
}

inline Found pointwise(const Graph &graph, const Node &node, const Box &box) {
    auto is_alike = [&](int sibling) { return graph.nodes[sibling].shape == node.shape; };
    return std::ranges::all_of(node.outputs, is_alike) ? aligned(graph, node, box, {}) : Found();
}

inline Found rows(const Graph &graph, const Node &node, const Box &box) {
    if (box.empty() || shape_of_input(graph, node, 0).size() != box.size()) return {};
    return aligned(graph, node, box, {int64_t(box.size()) - 1});
}

// Its settings are the axes that it works along.
inline Found other_axes(const Graph &graph, const Node &node, const Box &box) {
    return aligned(graph, node, box, *node.settings);
}

inline Found reduction(const Graph &graph, const Node &node, const Box &box) {
    return aligned(graph, node, box, settings::listed_axes(*node.settings));
}

// A transform is cut as a reduction is. It needs a rule of its own, because a node counts as a
// reduction if its rule is `reduction`.
inline Found transform(const Graph &graph, const Node &node, const Box &box) {
    return reduction(graph, node, box);
}

// Whether it is a reduction that gives the same when applied to parts of its axes and then to their
// results. A sum of floats does not: on the CPU, one of ten million terms can move by 1%.
inline bool reduces_in_any_order(const Node &node) {
    std::string_view dtype = node.dtype;
    bool is_exact = dtype.find("int") != dtype.npos;
    return node.operation->cut == reduction && (is_exact || !node.settings->back());
}

// One result for each row of the first input.
inline Found row_totals(const Graph &graph, const Node &node, const Box &box) {
    Part part = {box};
    for (int input : node.inputs) {
        const Dims &shape = graph.nodes[input].shape;
        if (shape.size() < box.size()) return {};
        if (!std::equal(node.shape.begin(), node.shape.end(), shape.begin())) return {};
        std::ranges::copy(box, part.inputs.emplace_back(whole(shape))->begin());
    }
    return part;
}

// Any further inputs are there for their shapes.
inline Found broadcast(const Graph &graph, const Node &node, const Box &box) {
    const Dims &shape = shape_of_input(graph, node, 0);
    Box needed(box.end() - shape.size(), box.end());
    for (size_t k = 0; k < shape.size(); k++) {
        if (shape[k] == 1) needed[k] = {0, 1};
    }
    return Part{box, {needed}, Making::broadcast};
}

inline Found transpose(const Graph &, const Node &node, const Box &box) {
    Box needed(box.size());
    for (size_t k = 0; k < box.size(); k++) needed.at(node.settings->at(k)) = box[k];
    return Part{box, {needed}};
}

// Sets `box` to the least of these axes' boxes that is one run of elements and covers `run`.
// Returns that box's run.
inline Range covering(Range run, std::span<const int64_t> lengths, std::span<Range> box) {
    int64_t stride = std::reduce(lengths.begin(), lengths.end(), int64_t{1}, std::multiplies());
    int64_t unit = 0;  // The stride of the outermost axis along which the run goes.
    for (size_t k = 0; k < lengths.size(); k++) {
        stride /= lengths[k];
        box[k] = {run.start / stride % lengths[k], (run.stop - 1) / stride % lengths[k] + 1};
        if (unit) box[k] = {0, lengths[k]};
        if (!unit && box[k].length() > 1) unit = stride;
    }
    return unit ? Range{run.start / unit * unit, divided_up(run.stop, unit) * unit} : run;
}

// The two shapes fall into groups of axes that have the same elements. Within a group, a part has
// to be one run of them, and a box in both shapes.
inline Found reshape(const Graph &graph, const Node &node, const Box &box) {
    const Dims &from = shape_of_input(graph, node, 0), &to = node.shape;
    Box needed = whole(from), made = box;
    for (size_t i = 0, j = 0; j < to.size();) {
        size_t first_i = i, first_j = j;
        Range run = {0, 1};
        for (int64_t had = 1, has = 1; j == first_j || had != has;) {
            if (had < has) {
                had *= from.at(i++);
                continue;
            }
            run = {run.start * to.at(j) + box[j].start, (run.stop - 1) * to[j] + box[j].stop};
            has *= to[j++];
        }
        auto of_input = [&](auto &all) { return std::span(all).subspan(first_i, i - first_i); };
        auto of_result = [&](auto &all) { return std::span(all).subspan(first_j, j - first_j); };
        for (Range earlier; earlier != run;) {
            earlier = covering(run, of_result(to), of_result(made));
            run = covering(earlier, of_input(from), of_input(needed));
        }
    }
    return Part{made, {needed}, Making::reshape};
}

inline Found slice(const Graph &, const Node &node, const Box &box) {
    size_t axes = box.size();
    Box needed;
    Dims settings(2 * axes);
    for (size_t k = 0; k < axes; k++) {
        int64_t step = node.settings->at(k), start = node.settings->at(axes + k);
        int64_t first = start + box[k].start * step, last = start + (box[k].stop - 1) * step;
        needed.push_back({std::min(first, last), std::max(first, last) + 1});
        settings[k] = first == last ? 1 : step;
        settings[axes + k] = first - needed[k].start;
    }
    return Part{box, {needed}, Making::slice, settings};
}

// Its results lie one after another along an axis of the input.
inline Found split(const Graph &graph, const Node &node, const Box &box) {
    int64_t axis = node.settings->at(0), offset = 0, total = 0;
    for (int sibling : node.outputs) {
        if (&graph.nodes[sibling] == &node) offset = total;
        total += graph.nodes[sibling].shape.at(axis);
    }
    if (total != shape_of_input(graph, node, 0).at(axis)) return {};
    Box needed = box;
    needed[axis] = box[axis].moved(offset);
    return Part{box, {needed}, Making::reshape};
}

inline Found concatenate(const Graph &graph, const Node &node, const Box &box) {
    int64_t axis = node.settings->at(0);
    Part part = {box};
    Range rest = box.at(axis);
    for (size_t i = 0; i < node.inputs.size() && rest.stop > 0; i++) {
        int64_t length = shape_of_input(graph, node, i).at(axis);
        if (rest.start < length) {
            Box &needed = part.inputs.emplace_back(box).value();
            needed[axis] = {std::max<int64_t>(0, rest.start), std::min(length, rest.stop)};
        } else {
            part.first_input++;
        }
        rest = rest.moved(-length);
    }
    if (part.inputs.size() == 1) part.making = Making::reshape;
    return part;
}

// The result has the axes of the indices, and then those of the source. Indices can lead anywhere
// along the axes that they are for.
inline Found gather(const Graph &graph, const Node &node, const Box &box) {
    Box source = whole(shape_of_input(graph, node, 0));
    size_t first = box.size() - source.size();
    Part part = {box, {}, Making::gather, node.settings};
    for (size_t k = 0; k < source.size(); k++) {
        if (std::ranges::count(*node.settings, int64_t(k))) {
            part.box[first + k] = {0, node.shape[first + k]};
        } else {
            source[k] = box[first + k];
        }
    }
    part.inputs.assign(node.inputs.size(), Box(box.begin(), box.begin() + first));
    part.inputs[0] = source;
    return part;
}

// Any third input is added.
inline Found matmul(const Graph &graph, const Node &node, const Box &box) {
    size_t axes = box.size();
    if (axes < 2 || node.inputs.size() > 3) return {};
    Part part = {box};
    for (size_t i = 0; i < node.inputs.size(); i++) {
        Dims shape = shape_of_input(graph, node, i);
        if (shape.size() != axes) return {};
        Box &needed = part.inputs.emplace_back(box).value();
        if (size_t summed = axes - 1 - i; i < 2) {
            needed[summed] = {0, std::exchange(shape[summed], node.shape[summed])};
        }
        if (shape != node.shape) return {};
    }
    return part;
}

// The weights, scales and biases are packed along their last axis, which is never cut.
inline Found quantized_matmul(const Graph &graph, const Node &node, const Box &box) {
    bool is_transposed = node.settings->at(settings::of_product::TRANSPOSED);
    Part part = {box, {box}};
    part.inputs[0]->back() = {0, shape_of_input(graph, node, 0).back()};
    if (!is_transposed) part.box.back() = {0, node.shape.back()};
    for (size_t i = 1; i < node.inputs.size(); i++) {
        const Dims &shape = shape_of_input(graph, node, i);
        if (shape.size() < 2 || (shape.size() > 2 && shape.size() != box.size())) return {};
        if (!std::equal(shape.begin(), shape.end() - 2, node.shape.begin())) return {};
        Box &needed = part.inputs.emplace_back(whole(shape)).value();
        std::copy_n(box.begin(), shape.size() - 2, needed.begin());
        if (is_transposed) needed.end()[-2] = box.back();
    }
    return part;
}

// A kernel that slides along one axis of a padded input.
struct Window {
    int64_t before, padding;  // The second is both ends' together.
    int64_t reach = 1, stride = 1, spacing = 1;

    // The operation keeps its padding, which is wrong wherever the input was cut. So `made`
    // is widened to all that it gives, of which the range that was asked for is right.
    // For a kernel that computes `tile` results together, those are the same as in the whole.
    Range needed_for(Range &made, int64_t length, int64_t tile = 1) const {
        int64_t first = made.start / tile * tile * stride - before, grid = tile * stride;
        int64_t last = (divided_up(made.stop, tile) * tile - 1) * stride - before + reach - 1;
        int64_t start = std::clamp<int64_t>(first / spacing, 0, length - 1) / grid * grid;
        int64_t stop = std::clamp<int64_t>(divided_up(last, spacing) + 1, start + 1, length);
        int64_t results = ((stop - start - 1) * spacing + 1 + padding - reach) / stride + 1;
        made = Range{0, results}.moved(start * spacing / stride);
        return {start, stop};
    }
};

inline Found pad(const Graph &graph, const Node &node, const Box &box) {
    const Dims &shape = shape_of_input(graph, node, 0);
    Part part = {box, {box, whole(shape_of_input(graph, node, 1))}};
    for (size_t k = 0; k < box.size(); k++) {
        Window window = {0, node.shape[k] - shape[k]};
        for (size_t i = 0; i < node.settings->size(); i += 2) {
            int64_t axis = (node.settings->at(i) + box.size()) % box.size();
            if (size_t(axis) == k) window.before += node.settings->at(i + 1);
        }
        part.inputs[0]->at(k) = window.needed_for(part.box[k], shape[k]);
    }
    return part;
}

// The axes are the batch, then those that the kernel slides along, and then the channels.
inline Found sliding(const Graph &graph, const Node &node, const Box &box, int64_t tile) {
    using namespace settings::of_convolution;
    const Dims &shape = shape_of_input(graph, node, 0), &kernel = shape_of_input(graph, node, 1);
    Part part = {box, {box, whole(kernel)}};
    part.box.back() = {0, node.shape.back()};
    part.inputs[0]->back() = {0, shape.back()};
    for (size_t k = 1; k + 1 < box.size(); k++) {
        auto its = [&](int setting) { return of_axis(*node.settings, k - 1, setting); };
        if (its(BEFORE) < 0 || its(PADDING) < its(BEFORE)) return {};
        Window window = {its(BEFORE), its(PADDING), (kernel[k] - 1) * its(DILATION) + 1,
                         its(STRIDE), its(SPACING)};
        bool is_of_image = k + 3 >= box.size();
        part.inputs[0]->at(k) = window.needed_for(part.box[k], shape[k], is_of_image ? tile : 1);
    }
    return part;
}

// Winograd's kernel on Metal rounds very differently from the others, and an element's rounding
// depends on its place in a tile. So a piece has the whole's tiles, and grows until MLX would
// choose that kernel for it too. Nor may a piece use that kernel if the whole does not.
inline Found convolution(const Graph &graph, const Node &node, const Box &box) {
    if (!node.on_gpu || graph.gpu->is_cuda) return sliding(graph, node, box, 1);
    auto uses_winograd = [&](const Dims &input, const Dims &result) {
        const Dims &kernel = shape_of_input(graph, node, 1);
        return rules::metal::suits_winograd(*node.settings, input, kernel, result);
    };
    bool whole_does = uses_winograd(shape_of_input(graph, node, 0), node.shape);
    for (Box wanted = box;;) {
        Found part = sliding(graph, node, wanted, whole_does ? rules::metal::WINOGRAD_TILE : 1);
        if (!part) return {};
        bool piece_does = uses_winograd(shape_of(*part->inputs[0]), shape_of(part->box));
        if (piece_does == whole_does) return part;
        if (piece_does) return {};
        for (size_t k = 0; k < wanted.size(); k++) {
            auto [start, stop] = wanted[k];
            wanted[k] = {std::max<int64_t>(0, start - 1), std::min(node.shape[k], stop + 1)};
        }
    }
}

}  // namespace cuts
