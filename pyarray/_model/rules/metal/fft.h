// Metal's rule for Fourier transforms: mlx/backend/metal/fft.cpp.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "../kernels.h"

namespace rules::metal {

constexpr int64_t COMPLEX_BYTES = 8, REAL_BYTES = 4;

// An input or a result of a transform along one axis.
struct Signal {
    Dims shape;
    int64_t itemsize;
    Layout layout = {};

    int64_t size() const { return size_of(whole(shape)); }
};

inline bool has_small_factors(int64_t length) {
    for (int64_t factor : {2, 3, 5, 7, 11, 13}) {
        while (length % factor == 0) length /= factor;
    }
    return length == 1;
}

// The kernels need the axis to be innermost in memory, and no gaps.
inline bool can_transform(const Layout &layout, size_t axis) {
    return layout.strides[axis] == 1 && (layout.row || layout.column);
}

inline Layout in_columns(const Dims &shape) {
    Dims reversed = dense(Dims(shape.rbegin(), shape.rend())).strides;
    return strided(shape, Dims(reversed.rbegin(), reversed.rend()));
}

// How MLX lays out a copy: the axis is innermost, and the others follow it from first to last.
inline Layout with_innermost(const Dims &shape, size_t axis) {
    Dims strides(shape.size(), 1);
    int64_t step = shape[axis];
    for (size_t k = 0; k < shape.size(); k++) {
        if (k != axis) strides[k] = std::exchange(step, step * shape[k]);
    }
    return strided(shape, std::move(strides));
}

// The length to which Bluestein's algorithm pads an axis.
inline int64_t padded_length(int64_t length) { return std::bit_ceil(uint64_t(2 * length - 1)); }

// Bluestein's algorithm pads a long, awkward length to a power of two, transforms that and
// transforms it back. `full` is whichever of the input and the result has the whole length.
inline Layout bluestein(Replay &r, const Signal &full, const Signal &result, size_t axis,
                        bool is_inverse) {
    Signal padded = {full.shape, COMPLEX_BYTES};
    padded.shape[axis] = padded_length(full.shape[axis]);
    r.workspace(full.shape[axis] + padded.shape[axis], COMPLEX_BYTES);
    int arrays = can_transform(dense(padded.shape), axis) ? 4 : 8;
    while (arrays--) r.workspace(padded.size(), COMPLEX_BYTES);
    if (is_inverse) {
        r.workspace(3 * full.size() + full.size() / full.shape[axis], COMPLEX_BYTES);
    } else if (full.itemsize == REAL_BYTES) {
        r.workspace(full.size(), COMPLEX_BYTES);
        Layout half = strided(result.shape, dense(full.shape).strides);
        half.data_size = full.size();  // The result is a view of the whole spectrum.
        return half;
    }
    return dense(result.shape);
}

// Allocates the working space of a transform along one axis, and returns its result's layout.
inline Layout transform_axis(Replay &r, const Signal &x, const Signal &result, size_t axis,
                             bool is_inverse) {
    const Signal &full = result.itemsize == REAL_BYTES ? result : x;
    int64_t length = full.shape[axis];
    bool is_usable = can_transform(x.layout, axis);
    if (!is_usable) r.workspace(x.size(), x.itemsize);
    if (length > 4096 && std::has_single_bit(uint64_t(length))) {  // It takes two passes.
        if (!is_usable) r.workspace(x.size(), x.itemsize);
        r.workspace(full.size(), COMPLEX_BYTES);
    } else if (length > 4096 || (length > 2048 && !has_small_factors(length))) {
        return bluestein(r, full, result, axis, is_inverse);
    } else if (!has_small_factors(length)) {  // One kernel does it all, from tables.
        r.workspace(length + padded_length(length), COMPLEX_BYTES);
    }
    if (!is_usable) return with_innermost(result.shape, axis);
    return x.layout.row ? dense(result.shape) : in_columns(result.shape);
}

// Several axes are transformed one by one, from the last to the first, or the other way for an
// inverse. So only the last axis is ever real.
inline void fft(Replay &r) {
    if (!r.in()->size || !r.out()->size) return;
    const Dims axes = settings::listed_axes(r.settings());
    bool is_inverse = r.settings().back();
    Signal x = {r.in()->shape, r.in()->itemsize, r.in().layout};
    for (size_t done = 0; done < axes.size(); done++) {
        size_t axis = axes[is_inverse ? done : axes.size() - 1 - done];
        bool is_last = done + 1 == axes.size();
        Signal result = {x.shape, is_last ? r.out()->itemsize : COMPLEX_BYTES};
        result.shape[axis] = r.out()->shape[axis];
        result.layout = transform_axis(r, x, result, axis, is_inverse);
        if (!is_last) r.workspace(result.layout.data_size, COMPLEX_BYTES);
        x = std::move(result);
    }
    r.allocate(r.out(), x.layout);
}

}  // namespace rules::metal
