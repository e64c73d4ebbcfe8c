// The rules of operations that compute, on the CPU or alike on every device. Each says which
// input's buffer an output takes over and what is copied first, as mlx/backend/cpu does.
#pragma once

#include "settings.h"
#include "views.h"

namespace rules {

inline void fresh(Replay &r) {
    for (Value *output : r.outputs) r.allocate(*output);
}

// Which free buffer a kernel takes over. With any, its result keeps all that a slice was cut from.
enum class Takes { its_size, any_size };

// The output lies as the input does, and in its buffer if that is free. Returns whether it was.
inline bool follow(Replay &r, Value &input, Takes takes = Takes::its_size) {
    bool donated = takes == Takes::any_size ? r.is_only_use(input) : r.can_donate(input, r.out());
    if (donated) {
        r.share(r.out(), input, input.layout);
    } else {
        r.allocate(r.out(), input.layout);
    }
    return donated;
}

// The output starts as a copy of the input, and is then worked on in place.
inline void start_from(Replay &r, Value &input, bool keeps_layout, Takes takes = Takes::its_size) {
    if (!keeps_layout || !follow(r, input, takes)) r.dispatches++;
}

inline void copy_unless(Replay &r, const Value &input, bool is_usable) {
    if (!is_usable) r.workspace(input->size, input->itemsize);
}

inline bool has_dense_rows(const Value &x) {
    return x.layout.contiguous && (x->shape.empty() || x.layout.strides.back() == 1);
}

inline void unary(Replay &r) {
    if (r.in().layout.contiguous) follow(r, r.in());
}

inline void full(Replay &r) {
    if (r.in().layout.data_size > 1) unary(r);
}

// Two or three inputs of one shape, of which some may be a single value broadcast.
inline void elementwise(Replay &r) {
    std::vector<Value *> vectors;
    for (Value *input : r.inputs) {
        if (input->layout.data_size != 1) vectors.push_back(input);
    }
    auto all = [&](bool Layout::*flag) {
        auto has_it = [=](Value *x) { return x->layout.*flag; };
        return std::all_of(vectors.begin(), vectors.end(), has_it);
    };
    bool alike = all(&Layout::row) || (vectors.size() == r.inputs.size() && all(&Layout::column)) ||
                 (r.inputs.size() == 2 && vectors.size() == 1 && all(&Layout::contiguous));
    for (Value *output : r.outputs) {
        auto donor = std::find_if(vectors.begin(), vectors.end(), [&](Value *x) {
            return (alike || x->layout.row) && r.can_donate(*x, *output);
        });
        if (donor != vectors.end()) {
            r.share(*output, **donor, (*donor)->layout);
        } else if (alike) {
            r.allocate(*output, (vectors.empty() ? r.in() : *vectors[0]).layout);
        }
    }
}

inline void compiled(Replay &r) {
    std::vector<Value *> vectors;
    bool rows = true, columns = true, gapless = true, forwards = true;
    for (Value *input : r.inputs) {
        if (input->node->size == 1) continue;
        vectors.push_back(input);
        bool is_whole = input->node->shape == r.out()->shape;
        rows &= is_whole && input->layout.row;
        columns &= is_whole && input->layout.column;
        gapless &= is_whole && input->layout.contiguous;
        forwards &= std::ranges::all_of(input->layout.strides, [](int64_t n) { return n >= 0; });
    }
    bool alike = forwards && !vectors.empty() && (vectors.size() == 1 ? gapless : rows || columns);
    size_t next = 0;
    for (Value *x : vectors) {
        if (next == r.outputs.size()) break;
        Value &output = r.out(next);
        bool matches = alike || (x->layout.row && x->node->size == output->size);
        if (!matches || x->node->itemsize != output->itemsize || !r.is_only_use(*x)) continue;
        r.share(output, *x, alike ? x->layout : dense(output->shape));
        next++;
    }
    for (; alike && next < r.outputs.size(); next++) r.allocate(r.out(next), vectors[0]->layout);
}

inline void along_rows(Replay &r) {
    start_from(r, r.in(), has_dense_rows(r.in()), Takes::any_size);
}

inline void in_place(Replay &r) { start_from(r, r.in(), r.in().layout.row); }
inline void in_any_buffer(Replay &r) { start_from(r, r.in(), r.in().layout.row, Takes::any_size); }
inline void sort(Replay &r) { start_from(r, r.in(), r.in().layout.contiguous); }

inline void slice_update(Replay &r) {
    Value &x = r.in();
    start_from(r, x, x.layout.contiguous && x.layout.data_size == x->size && x->size > 1);
}

inline void concatenate(Replay &r) { r.dispatches = r.inputs.size(); }
inline void pad(Replay &r) { r.dispatches = 2; }

inline void from_dense_inputs(Replay &r) {
    fresh(r);
    for (Value *input : r.inputs) copy_unless(r, *input, input->layout.row);
}

inline void from_dense_rows(Replay &r) {
    fresh(r);
    copy_unless(r, r.in(), has_dense_rows(r.in()));
}

// Only each matrix need be dense, not the batch of them.
inline void from_dense_matrices(Replay &r) {
    fresh(r);
    for (Value *x : r.inputs) {
        const Dims &shape = x->node->shape, &strides = x->layout.strides;
        if (shape.size() < 2 || x->layout.data_size == 1) continue;
        copy_unless(r, *x, strides.back() == 1 && strides.end()[-2] == shape.back());
    }
}

using namespace settings::of_product;

// A row is summed in float32, unless the weights are transposed.
template <Rule copies>
void quantized_on_cpu(Replay &r) {
    copies(r);
    if (!r.settings()[TRANSPOSED]) r.workspace(r.out()->shape.back(), 4);
}

// The first operand is rounded through the format, and weights that are not packed yet are packed.
inline void both_quantized(Replay &r) {
    from_dense_matrices(r);
    r.workspace(r.in()->size, r.in()->itemsize);
    if (std::string_view(r.in(1)->dtype) != "uint32") r.workspace(r.in(1)->size, 1);
}

// LAPACK works on one matrix at a time, in so many squares of its shorter side and a panel of rows.
inline void lapack(Replay &r, double squares, bool copies_input) {
    constexpr int64_t PANEL_ROWS = 72;
    fresh(r);
    copy_unless(r, r.in(), !copies_input);
    const Dims &shape = r.in()->shape;
    int64_t side = std::min(shape.back(), shape.end()[-2]);
    r.workspace(int64_t(squares * side * side) + PANEL_ROWS * side, r.in()->itemsize);
}

inline void lu(Replay &r) { lapack(r, 0, false); }
inline void qr(Replay &r) { lapack(r, 0, true); }

// Each of these has further outputs only if it computes vectors.
inline void eig(Replay &r) { lapack(r, r.outputs.size() > 1 ? 2.25 : 0, true); }
inline void eigh(Replay &r) { r.outputs.size() > 1 ? lapack(r, 2, false) : qr(r); }

inline void svd(Replay &r) {
    const Dims &shape = r.in()->shape;
    auto [shorter, longer] = std::minmax(shape.back(), shape.end()[-2]);
    bool starts_with_qr = 6 * longer >= 11 * shorter;
    lapack(r, r.outputs.size() > 1 ? 3 + starts_with_qr : 0, true);
}

inline void copy_operands_on_cpu(Replay &r) {
    for (Value *x : {&r.in(0), &r.in(1)}) {
        const Dims &shape = x->node->shape, &strides = x->layout.strides;
        if (shape.size() < 2) continue;
        bool plain = strides.end()[-2] == shape.back() && strides.back() == 1;
        bool transposed = strides.end()[-2] == 1 && strides.back() == shape.end()[-2];
        copy_unless(r, *x, plain || transposed);
    }
}

inline void matmul_on_cpu(Replay &r) {
    fresh(r);
    copy_operands_on_cpu(r);
}

inline void addmm_on_cpu(Replay &r) {
    Value &addend = r.in(2);
    start_from(r, addend, addend.layout.row && addend.layout.data_size > 1);
    copy_operands_on_cpu(r);
}

using namespace settings::of_convolution;

// The elements of the matrix that has a row for each place of the kernel.
inline int64_t unfolded(Replay &r) {
    int64_t channels = std::max<int64_t>(1, r.out()->shape.back());
    return r.out()->size / channels * (r.in(1)->size / channels) * r.settings()[GROUPS];
}

// It unfolds its input in float32, unless it is one that a slow loop handles with no copy.
inline void convolution_on_cpu(Replay &r) {
    fresh(r);
    const Dims &is = r.settings();
    Value &x = r.in(0), &weight = r.in(1);
    bool is_plain_1d = x->shape.size() == 3 && !is[FLIPPED];
    if (is[DILATED_KERNEL] || is[DILATED_INPUT] || (is[GROUPS] > 1 && !is_plain_1d)) return;
    int64_t padded = x->shape.front() * x->shape.back();
    for (size_t i = 1; i + 1 < x->shape.size(); i++) {
        padded *= x->shape[i] + of_axis(is, i - 1, PADDING);
    }
    r.workspace(std::max<int64_t>(0, padded) + 1, 4);  // With the zero that it is padded with.
    r.workspace(unfolded(r), 4);
    if (weight->itemsize != 4 || !weight.layout.row || is[GROUPS] > 1 || is[FLIPPED]) {
        r.workspace(weight->size, 4);
    }
    if (r.out()->itemsize != 4) r.workspace(r.out()->size, 4);
    r.dispatches++;
}

inline void send(Replay &r) {
    copy_unless(r, r.in(), r.in().layout.row);
    r.share(r.out(), r.in(), r.in().layout);
}

}  // namespace rules
