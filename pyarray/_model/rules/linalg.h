// The rules of linear algebra, which MLX does with LAPACK on the CPU. The sizes of the working
// space are those that the reference LAPACK asks for, rounded up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels.h"

namespace rules::linalg {

inline int64_t shorter_side(const Value &x) {
    return std::min(x->shape.back(), x->shape.end()[-2]);
}

// LAPACK works on one matrix at a time, in so many squares of its shorter side, a panel of its rows
// and one of its columns, and a few vectors.
inline void working_space(Replay &r, int squares) {
    constexpr int64_t PANEL = 32, VECTORS = 4, INTEGER_VECTORS = 8;
    const Value &x = r.in();
    int64_t side = shorter_side(x), panels = PANEL * (x->shape.back() + x->shape.end()[-2]);
    r.workspace(squares * side * side + panels + VECTORS * side, x->itemsize);
    r.workspace(INTEGER_VECTORS * side, 4);
}

inline void copy_input(Replay &r) { r.workspace(r.in()->size, r.in()->itemsize); }

// LAPACK writes each matrix column by column.
inline void allocate_transposed(Replay &r, Value &output) {
    Dims strides = dense(output->shape).strides;
    strides.back() = output->shape.end()[-2];
    strides.end()[-2] = 1;
    r.allocate(output, strided(output->shape, std::move(strides)));
}

inline void inverse(Replay &r) {
    in_place(r);
    working_space(r, 0);
}

// MLX gives the factors' size in bytes where it means elements. An operation that keeps their
// layout therefore allocates that many elements.
inline void lu(Replay &r) {
    allocate_transposed(r, r.out());
    r.out().layout.data_size *= r.out()->itemsize;
}

inline void qr(Replay &r) {
    fresh(r);
    copy_input(r);
    working_space(r, 0);
    const Dims &shape = r.in()->shape;  // A scale for each reflector, of all the matrices at once.
    int64_t longer_side = std::max({shape.back(), shape.end()[-2], int64_t{1}});
    r.workspace(r.in()->size / longer_side, r.in()->itemsize);
}

// Each of the rules below has further outputs only if it computes vectors.
inline bool has_vectors(const Replay &r) { return r.outputs.size() > 1; }

inline void eig(Replay &r) {
    constexpr int64_t SMALL_MATRIX = 4400, VECTORS_PANEL = 64;
    r.allocate(r.out());
    if (has_vectors(r)) allocate_transposed(r, r.out(1));
    copy_input(r);
    working_space(r, 2 * has_vectors(r));
    int64_t panel = has_vectors(r) * VECTORS_PANEL * shorter_side(r.in());
    r.workspace(SMALL_MATRIX + panel, r.in()->itemsize);
}

inline void eigh(Replay &r) {
    r.allocate(r.out());
    has_vectors(r) ? allocate_transposed(r, r.out(1)) : copy_input(r);
    working_space(r, 2 * has_vectors(r));
}

inline void svd(Replay &r) {
    const Dims &shape = r.in()->shape;
    bool starts_with_qr = std::max(shape.back(), shape.end()[-2]) >= 11 * shorter_side(r.in()) / 6;
    fresh(r);
    copy_input(r);
    working_space(r, has_vectors(r) ? 3 + starts_with_qr : 0);
}

}  // namespace rules::linalg
