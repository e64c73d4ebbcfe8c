// Metal's rules for reductions, scans and sorts: reduce.cpp, scan.cpp and sort.cpp of
// mlx/backend/metal.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../kernels.h"

namespace rules::metal {

// A scan never takes its input's buffer, but keeps the layout of one that has no gaps.
inline void scan(Replay &r) {
    Value &x = r.in();
    if (keeps_layout_along_axis(r)) r.allocate(r.out(), x.layout);
    if (r.pace.is_cautious) copy_unless(r, x, x.layout.row);
}

// The shortest distance in memory between two terms of a reduction.
inline int64_t step_between_terms(const Dims &shape, const Dims &strides, const Dims &axes) {
    int64_t step = NEVER;
    for (int64_t axis : axes) {
        if (shape[axis] > 1 && strides[axis]) step = std::min(step, strides[axis]);
    }
    return step;
}

// Whether a kernel can reduce these axes as they lie: all that is inside the innermost is dense.
inline bool can_reduce(const Value &x, const Dims &axes) {
    const Dims &shape = x->shape, &strides = x.layout.strides;
    bool is_whole = x.layout.contiguous && x.layout.data_size == x->size;
    if (x.layout.row || (is_whole && axes.size() == shape.size())) return true;
    int64_t step = step_between_terms(shape, strides, axes), dense = 1;
    for (int64_t i = shape.size(); i-- && step > 1;) {
        if (i == axes.back() || shape[i] == 1) continue;
        if (!strides[i]) return dense > step;
        if (strides[i] != dense) break;
        dense *= shape[i];
    }
    return step > 0 && dense >= step;
}

// Long columns are first reduced to 32 or 128 partial results for each element of `result`.
// `step` is the distance in memory between two terms of a column.
inline void reduce_columns(Replay &r, const Value &result, int64_t terms, int64_t step) {
    if (step < 32 && terms >= 1024) {
        r.workspace((terms >= 32768 ? 128 : 32) * result->size, result->itemsize);
    } else if (terms > 256 && result->size < 32768) {
        r.workspace(32 * result->size, result->itemsize);
    }
}

inline void reduce(Replay &r) {
    fresh(r);
    Value &x = r.in(), &result = r.out();
    if (!x->size || result->size == x->size) return;
    const Dims axes = settings::listed_axes(r.settings());
    bool is_usable = can_reduce(x, axes);
    copy_unless(r, x, is_usable);
    const Dims strides = is_usable ? x.layout.strides : dense(x->shape).strides;
    int64_t step = step_between_terms(x->shape, strides, axes);
    if (step > 1) return reduce_columns(r, result, x->size / result->size, step);
    if (result->size == 1 && x->size > 4096) {
        r.workspace(x->nbytes() <= 1 << 26 ? 128 : 4096, result->itemsize);
    }
}

// Rows longer than one block are merged through two buffers of values and two of indices.
inline void sort(Replay &r) {
    fresh(r);
    int64_t block = r.in()->itemsize > 4 ? 1024 : 2048;
    if (r.in()->shape.empty() || r.in()->shape.at(r.settings().at(0)) <= block) return;
    for (int64_t itemsize : {r.in()->itemsize, r.in()->itemsize, int64_t{4}, int64_t{4}}) {
        r.workspace(r.in()->size, itemsize);
    }
}

}  // namespace rules::metal
