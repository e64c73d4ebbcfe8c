// Metal's rules for products with quantized weights: mlx/backend/metal/quantized.cpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "products.h"
#include "reductions.h"

namespace rules::metal {

// Whether the input lies in rows once `from_dense_matrices` has copied it or not.
inline bool will_lie_in_rows(const Value &x) { return x.layout.row || !has_dense_matrices(x); }

// No GPU uses the kernel for matrices with fewer rows than this.
constexpr int64_t FEWEST_MATRIX_ROWS = 6;
// A result with fewer tiles of 32x32 than this is summed in as many parts as make up the number.
constexpr int64_t TILES_AT_ONCE = 512;

// From how many rows a product with transposed weights uses the kernel for matrices.
inline int64_t fewest_matrix_rows(const Gpu &gpu, int64_t longer_side) {
    size_t size = longer_side <= 2048 ? 0 : longer_side <= 4096 ? 1 : 2;
    if (gpu.chip == 'd') return Dims{32, 18, 12}[size];
    if (gpu.generation >= 17) return Dims{33, 25, 13}[size];
    return (gpu.generation >= 15 ? Dims{13, 15, 13} : Dims{14, 10, FEWEST_MATRIX_ROWS})[size];
}

// Each part is a float32 array of the result's shape, and covers whole groups of the weights.
inline void sum_groups_in_parts(Replay &r, int64_t m, int64_t n, int64_t k) {
    int64_t groups = std::min(r.in(2)->shape.back(), k / 32);
    int64_t parts = std::min(TILES_AT_ONCE / (divided_up(m, 32) * divided_up(n, 32)), groups);
    while (parts > 1 && groups % parts) parts--;
    if (parts <= 1) return;
    r.workspace(parts * m * n, 4);
    reduce_columns(r, r.out(), parts, m * n);
}

inline void quantized_matmul(Replay &r) {
    r.pace.is_cautious ? quantized_on_cpu<from_dense_inputs>(r) : from_dense_matrices(r);
    const Value &x = r.in();
    if (!x->size || !r.out()->size) return;
    int64_t k = x->shape.back(), n = r.out()->shape.back();
    bool is_folded = x->shape.size() < 2 || (r.in(1)->shape.size() == 2 && will_lie_in_rows(x));
    int64_t m = is_folded ? x->size / k : x->shape.end()[-2];
    if (!r.settings()[TRANSPOSED]) {  // Only a few long rows are summed in parts.
        if (m < 4 && k >= 1024) r.workspace((k > 8192 ? 32 : 8) * r.out()->size, x->itemsize);
    } else if (!r.gpu().is_cuda && r.out()->size == m * n &&
               m >= fewest_matrix_rows(r.gpu(), std::max(k, n))) {
        sum_groups_in_parts(r, m, n, k);
    }
}

// The kernel for sorted rows is used only with 16 rows, and four for each matrix.
inline void gather_quantized(Replay &r) {
    r.pace.is_cautious ? quantized_on_cpu<from_dense_matrices>(r) : from_dense_matrices(r);
    if (!has_sorted_rows(r) || !r.in(1)->size) return;
    const Dims &weights = r.in(1)->shape;
    int64_t rows = r.out()->size / r.out()->shape.back();
    int64_t matrices = r.in(1)->size / (weights.back() * weights.end()[-2]);
    if (rows < std::max<int64_t>(16, 4 * matrices)) return;
    line_up_rows(r, will_lie_in_rows(r.in()));
    // The last two inputs are indices.
    for (size_t i = 1; i + 2 < r.inputs.size(); i++) {
        copy_unless(r, r.in(i), will_lie_in_rows(r.in(i)));
    }
}

}  // namespace rules::metal
