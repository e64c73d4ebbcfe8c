// Metal's rules for norms and their gradients: mlx/backend/metal/normalization.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reductions.h"

namespace rules::metal {

// A norm works in place on rows that follow each other, which those of transposed heads do not.
inline void norm(Replay &r) {
    Value &x = r.in();
    bool is_usable = has_dense_rows(x);
    if (is_usable && x->shape.size() > 1 && x->shape.end()[-2] > 1) {
        int64_t step = x.layout.strides.end()[-2];
        is_usable = !step || step == x->shape.back();
    }
    start_from(r, x, is_usable, Takes::any_size);
}

// The input's gradient takes the buffer of the input, or else of the gradient that comes in.
inline void layer_norm_gradient(Replay &r) {
    bool has_weight = !r.in(1)->shape.empty();
    for (Value *x : {r.inputs.front(), r.inputs.back()}) {
        if (!x->layout.row || !r.is_only_use(*x)) continue;
        if (r.out().buffer < 0) {
            r.share(r.out(), *x, x->layout);
        } else {
            has_weight = false;  // The other holds the weight's gradient before it is summed.
        }
    }
    if (has_weight) r.workspace(r.in()->size, r.in()->itemsize);
    for (size_t i : {1, 2}) {  // The gradients of the weight and the bias.
        int64_t width = r.out(i)->size;
        if (width > 1) reduce_columns(r, r.out(i), r.in()->size / width, width);
    }
}

// The input's gradient takes no input's buffer. The weight's is summed from up to 512 partial rows,
// or from every row if they are long.
inline void rms_norm_gradient(Replay &r) {
    fresh(r);
    Value &x = r.in();
    copy_unless(r, x, x.layout.row || r.in(2).layout.row);
    if (r.in(1)->shape.empty() || !x->size) return;
    int64_t width = x->shape.back(), rows = x->size / width;
    if (width <= 4096) rows = divided_up(rows, divided_up(rows, 512));
    r.workspace(rows * width, x->itemsize);
    reduce_columns(r, r.out(1), rows, width);
}

}  // namespace rules::metal
