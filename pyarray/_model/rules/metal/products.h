// Metal's rules for products of matrices: mlx/backend/metal/matmul.cpp.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "../kernels.h"

namespace rules::metal {

// The kernels take any matrix whose rows or columns are dense. A vector must be dense itself.
inline void from_strided_matrices(Replay &r) {
    fresh(r);
    if (r.pace.is_cautious) return copy_operands_on_cpu(r);
    for (size_t i : {0, 1}) {
        const Dims &shape = r.in(i)->shape, &strides = r.in(i).layout.strides;
        if (shape.size() < 2) continue;
        int64_t down = strides.end()[-2], across = strides.back();
        bool is_vector = (i ? shape.back() : shape.end()[-2]) == 1;
        bool in_rows = across == 1 && (!is_vector || down == shape.back());
        bool in_columns = down == 1 && (!is_vector || across == shape.end()[-2]);
        copy_unless(r, r.in(i), in_rows || in_columns);
    }
}

// Into how many sums a product of an m x k and a k x n matrix is split, or 0.
inline int64_t partial_sums(const Gpu &gpu, int64_t m, int64_t n, int64_t k) {
    int64_t side = std::max(m, n);
    if (gpu.has_neural_accelerators()) {
        if (k < 3 * side && (side > 1024 || k <= 2 * side)) return 0;
        return k <= 4096 ? 2 : divided_up(k, 4096);
    }
    int64_t most_tiles = gpu.is_large() ? 2048 : 1024;
    if (divided_up(m, 16) * divided_up(n, 16) > most_tiles || k < 128 || k < side) return 0;
    uint64_t for_each_tile = k / 16 / (divided_up(m, 32) * divided_up(n, 32));
    return std::clamp<int64_t>(std::bit_ceil(for_each_tile), 2, 32);
}

// A long product with a small result is summed in float32 parts.
inline void sum_in_parts(Replay &r, int64_t m, int64_t n, int64_t k) {
    if (r.gpu().is_cuda || std::min(m, n) <= 1) return;
    if (int64_t sums = partial_sums(r.gpu(), m, n, k)) r.workspace(sums * m * n, 4);
}

// From the M3 on, a few rows in half precision meet a layer's weights in one pass.
inline bool has_few_rows(Replay &r) {
    const Value &x = r.in(), &weights = r.in(1);
    bool is_layer = x.layout.row && weights.layout.column && x->shape.back() % 4 == 0;
    int64_t rows = r.out()->size / r.out()->shape.back();
    return r.gpu().generation >= 15 && is_layer && x->itemsize == 2 && rows <= 15;
}

inline void matmul(Replay &r) {
    from_strided_matrices(r);
    if (!r.out()->size || has_few_rows(r)) return;
    const Dims &shape = r.out()->shape, &strides = r.in(1).layout.strides;
    int64_t n = shape.back(), rows = r.out()->size / n;
    // A dense batch that meets one matrix is multiplied as one tall matrix.
    auto is_zero = [](int64_t stride) { return !stride; };
    bool is_folded = r.in().layout.row && std::all_of(strides.begin(), strides.end() - 2, is_zero);
    if (rows == shape.end()[-2] || is_folded) sum_in_parts(r, rows, n, r.in()->shape.back());
}

// Whether a gathered product multiplies single rows by matrices that come in sorted order.
inline bool has_sorted_rows(Replay &r) {
    return r.settings()[SORTED] && r.in()->shape.end()[-2] == 1 && r.out()->size;
}

// The kernel for sorted rows needs a dense row of the input for each row of the result.
inline void line_up_rows(Replay &r, bool is_dense) {
    int64_t size = r.out()->size / r.out()->shape.back() * r.in()->shape.back();
    if (size != r.in()->size || !is_dense) r.workspace(size, r.in()->itemsize);
}

// MLX's `ensure_batch_contiguous`, which the kernel for sorted rows applies to its matrices.
inline bool is_even_batch(const Value &x) {
    const Dims &shape = x->shape, &strides = x.layout.strides;
    if (x.layout.row) return true;
    for (size_t i = 0; i + 3 < shape.size(); i++) {
        if (strides[i + 1] * shape[i] != strides[i]) return false;
    }
    int64_t down = strides.end()[-2], across = strides.back();
    if (shape.back() > 1) return across == 1 || down == 1;
    return down == 1 && (across == 1 || across == shape.end()[-2]);
}

inline void gather_matmul(Replay &r) {
    if (!has_sorted_rows(r)) return from_strided_matrices(r);
    fresh(r);
    line_up_rows(r, r.in().layout.row);
    bool is_usable = is_even_batch(r.in(1)) && (!r.pace.is_cautious || suits_blas(r.in(1)));
    copy_unless(r, r.in(1), is_usable);
}

}  // namespace rules::metal
