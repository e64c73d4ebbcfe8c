// The rules of operations that compute, on the CPU or alike on every device. Each says which
// input's buffer an output takes over and what is copied first, as mlx/backend/cpu does.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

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

// Whether a sort or a scan can keep its input's layout: it has no gaps, and is not broadcast along
// the axis.
inline bool keeps_layout_along_axis(Replay &r) {
    const Layout &layout = r.in().layout;
    return layout.contiguous && (layout.strides.empty() || layout.strides.at(r.settings().at(0)));
}

inline void sort(Replay &r) { start_from(r, r.in(), keeps_layout_along_axis(r)); }

// A sum or a product in half precision is worked out in float32.
inline void reduce_on_cpu(Replay &r) {
    fresh(r);
    bool is_half = r.out()->itemsize == 2 && std::string_view(r.out()->dtype).ends_with("float16");
    if (is_half && r.settings().back()) r.workspace(r.out()->size, 4);
}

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

// One result for each row. The results lie as the rows do, in a buffer with room for them all.
inline void from_dense_rows(Replay &r) {
    fresh(r);
    const Value &x = r.in();
    copy_unless(r, x, has_dense_rows(x));
    if (!has_dense_rows(x) || x.layout.row || !x->size) return;
    Layout &layout = r.out().layout = x.layout;
    layout.data_size /= x->shape.back();
    for (int64_t &stride : layout.strides) stride /= x->shape.back();
    layout.column = false;
}

// Whether each matrix is dense. The batch of them need not be.
inline bool has_dense_matrices(const Value &x) {
    const Dims &shape = x->shape, &strides = x.layout.strides;
    if (shape.size() < 2) return shape.empty() || strides[0] == 1;
    return strides.back() == 1 && strides.end()[-2] == shape.back();
}

inline void from_dense_matrices(Replay &r) {
    fresh(r);
    for (Value *x : r.inputs) copy_unless(r, *x, has_dense_matrices(*x));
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

// The CPU multiplies matrices that are dense, or the transposes of dense ones.
inline bool suits_blas(const Value &x) {
    const Dims &shape = x->shape, &strides = x.layout.strides;
    if (shape.size() < 2 || has_dense_matrices(x)) return true;
    return strides.end()[-2] == 1 && strides.back() == shape.end()[-2];
}

inline void copy_operands_on_cpu(Replay &r) {
    for (size_t i : {0, 1}) copy_unless(r, r.in(i), suits_blas(r.in(i)));
}

inline void matmul_on_cpu(Replay &r) {
    fresh(r);
    copy_operands_on_cpu(r);
}

// The operands' masks are applied to copies, which keep any gaps. With a mask of floats, the
// operands are always made dense.
inline void masked_matmul_on_cpu(Replay &r) {
    fresh(r);
    bool has_floats = std::string_view(r.inputs.back()->node->dtype) != "bool";
    for (const Value *x : {&r.in(0), &r.in(1)}) {
        bool is_usable = !has_floats && suits_blas(*x);
        copy_unless(r, *x, is_usable);
        if (is_usable && r.inputs.size() > 3) r.workspace(x->layout.data_size, x->node->itemsize);
    }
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
    if (weight->itemsize != 4 || !weight.layout.row || is[GROUPS] > 1) r.workspace(weight->size, 4);
    if (is[FLIPPED]) r.workspace(weight->size, 4);
    if (r.out()->itemsize != 4) r.workspace(r.out()->size, 4);
    r.dispatches++;
}

inline void send(Replay &r) {
    copy_unless(r, r.in(), r.in().layout.row);
    r.share(r.out(), r.in(), r.in().layout);
}

}  // namespace rules
