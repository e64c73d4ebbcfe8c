// Making the pieces in MLX's own graph. As with any plan, that graph is right at every moment: no
// node changes until all pieces exist, and then only to another way to its value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "rewiring.h"
#include "mlx/ops.h"

inline mx::Shape as_shape(std::span<const int64_t> dims) { return {dims.begin(), dims.end()}; }

inline mx::array slice_for(const Piece &piece, const mx::array &input, mx::Stream stream) {
    size_t axes = piece.shape.size();
    std::span settings = *piece.settings;
    mx::Shape steps = as_shape(settings.first(axes)), starts = as_shape(settings.last(axes)), stops;
    for (size_t k = 0; k < axes; k++) {
        int stop = starts[k] + (piece.shape[k] - 1) * steps[k] + (steps[k] > 0 ? 1 : -1);
        stops.push_back(stop < 0 ? stop - input.shape(k) : stop);  // As in Python, -1 is the last.
    }
    return mx::slice(input, starts, stops, steps, stream);
}

inline Handles made(const Piece &piece, const mx::array &original, const Handles &inputs) {
    mx::Shape shape = as_shape(piece.shape);
    mx::Stream stream = original.primitive().stream();
    const mx::array &first = inputs.at(0);
    switch (piece.making) {
    case Making::again:
        return again(original, inputs, shape);
    case Making::slice:
        return {slice_for(piece, first, stream)};
    case Making::reshape:
        return {mx::reshape(first, shape, stream)};
    case Making::broadcast:
        return {mx::broadcast_to(first, shape, stream)};
    case Making::contiguous:
        return {mx::contiguous(first, false, stream)};
    case Making::gather: {
        std::vector<int> axes(piece.settings->begin(), piece.settings->end());
        mx::Shape sizes = as_shape(std::span(piece.shape).last(first.ndim()));
        return {mx::gather(first, {inputs.begin() + 1, inputs.end()}, axes, sizes, stream)};
    }
    case Making::join:
        break;
    }
    mx::Shape starts = as_shape(*piece.settings), stops = starts;
    for (size_t k = 0; k < stops.size(); k++) stops[k] += inputs.at(1).shape(k);
    return {mx::slice_update(first, inputs[1], starts, stops, stream)};
}

// Returns the handles of the graph `with_cuts`.
inline Handles make_pieces(const Cuts &cuts, Handles handles) {
    size_t own = handles.size();
    std::vector<std::pair<int, mx::array>> replacements;
    for (const Piece &piece : cuts.pieces) {
        const Handles inputs = handles_at(handles, piece.inputs);
        for (mx::array &array : made(piece, handles[piece.original], inputs)) {
            if (array.shape() != as_shape(piece.shape) || !reads(array, handles, piece.inputs)) {
                throw std::runtime_error(
                    "This version of MLX builds an operation in a way that pyarray does not know, "
                    "so nothing was cut. Upgrade pyarray, or use `fit` in place of `chunk`.");
            }
            if (size_t(piece.node) < own) {
                replacements.emplace_back(piece.node, std::move(array));
            } else {
                handles.push_back(std::move(array));
            }
        }
    }
    for (auto &[i, array] : replacements) {
        handles[i].primitive_ptr().swap(array.primitive_ptr());
        handles[i].inputs().swap(array.inputs());
    }
    return handles;
}
