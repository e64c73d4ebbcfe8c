// Metal's rules for the operations whose only cost, beyond their results, is a copy of an input.
#pragma once

#include "../kernels.h"

namespace rules::metal {

// Unlike the CPU's kernel, this one never takes its input's buffer.
inline void full(Replay &r) {
    const Layout &layout = r.in().layout;
    if (layout.data_size > 1 && layout.contiguous) r.allocate(r.out(), layout);
}

// To rotate only part of each row, MLX starts from a copy. A copy takes over no larger buffer.
inline void rope(Replay &r) {
    r.settings().at(0) < r.in()->shape.back() ? in_place(r) : in_any_buffer(r);
}

// The kernel counts the places that are set, in 32 bits for each element of a dense mask.
inline void masked_scatter(Replay &r) {
    in_place(r);
    copy_unless(r, r.in(1), r.in(1).layout.row);
    r.workspace(r.in(1)->size, 4);
}

// The first setting is the kernel's `ensure_row_contiguous`.
inline void custom_kernel(Replay &r) { r.settings().at(0) ? from_dense_inputs(r) : fresh(r); }

}  // namespace rules::metal
