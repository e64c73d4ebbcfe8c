// Metal's rules for attention: mlx/backend/metal/scaled_dot_product_attention.cpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "../kernels.h"

namespace rules::metal {

// Into how many blocks the keys are cut for a few queries, or 0.
inline int64_t attention_blocks(const Gpu &gpu, const Dims &queries, const Dims &keys) {
    int64_t length = keys[2], readers = queries[1] / keys[1] * queries[2];
    if (length < (gpu.is_large() ? 1024 : keys[1] < queries[1] ? 4096 : NEVER)) return 0;
    if (gpu.chip == 's' && length > 1024 && readers > 4) {
        return length <= 8192 ? 128 : length <= 32768 ? 256 : length <= 65536 ? 512 : 1024;
    }
    if (gpu.chip != 'd') return gpu.chip == 's' || readers >= 4 ? 64 : 32;
    if (readers >= 6 && length >= 16384) return length < 65536 ? 512 : 1024;
    return readers <= 2 && length > 8192 ? 256 : 128;
}

// The kernel for a few queries steps through the batch and the heads as one axis.
inline void copy_inputs_for_few_queries(Replay &r) {
    // A copy of the queries becomes the result, if that has their size.
    copy_unless(r, r.in(), r.in().layout.row || r.in()->size == r.out()->size);
    for (size_t i = 1; i < r.inputs.size(); i++) {
        const Value &x = r.in(i);
        const Dims &shape = x->shape, &strides = x.layout.strides;
        bool is_one_axis = shape.size() < 4 || shape[0] == 1 || shape[1] == 1 ||
                           strides[0] == strides[1] * shape[1];
        bool is_mask = i > 2 && shape.size() == 4;
        copy_unless(r, x, x.layout.row || (is_one_axis && (is_mask || strides.back() == 1)));
    }
}

// The scores are never written out. Arrays are batch x heads x tokens x features.
inline void attention(Replay &r) {
    const Dims &shape = r.out()->shape;
    if (shape[2] > 8) {  // The result lies by tokens, so that joining the heads copies nothing.
        int64_t token = shape[1] * shape[3];
        r.allocate(r.out(), strided(shape, {shape[2] * token, shape[3], token, 1}));
        for (Value *x : r.inputs) copy_unless(r, *x, x->layout.strides.back() == 1);
        return;
    }
    fresh(r);
    copy_inputs_for_few_queries(r);
    if (int64_t blocks = attention_blocks(r.gpu(), r.in(0)->shape, r.in(1)->shape)) {
        r.workspace(blocks * r.out()->size, r.out()->itemsize);
        r.workspace(2 * blocks * r.out()->size / shape[3], 4);
    }
}

// The gradient works on tiles of the scores, and sums the three gradients in float32.
inline void attention_gradient(Replay &r) {
    constexpr int64_t TILE = 1024;
    from_dense_inputs(r);
    const Dims &q = r.in(0)->shape, &k = r.in(1)->shape, &v = r.in(2)->shape;
    int64_t heads = q[0] * q[1], rows = std::min(q[2], TILE), columns = std::min(k[2], TILE);
    int64_t itemsize = r.in()->itemsize;
    for (int64_t each : {int64_t{4}, itemsize, itemsize}) r.workspace(heads * rows * columns, each);
    if (itemsize != 4) r.workspace((heads * rows + k[0] * k[1] * columns) * q[3], 4);
    r.workspace(heads * (rows * q[3] + columns * (k[3] + v[3])), itemsize);
    for (size_t i = 0; i < 3; i++) r.workspace(r.in(i)->size, 4);
    constexpr int KERNELS_FOR_A_TILE = 8;
    r.dispatches += KERNELS_FOR_A_TILE * divided_up(q[2], TILE) * divided_up(k[2], TILE);
}

// The gradient of gated delta attention sums all its results but the state's in float32.
inline void gated_delta_gradient(Replay &r) {
    from_dense_inputs(r);
    for (size_t i = 0; i + 1 < r.outputs.size(); i++) r.workspace(r.out(i)->size, 4);
}

}  // namespace rules::metal
