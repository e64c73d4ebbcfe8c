// The rules of operations that compute, and the table of all rules. Each says which input's buffer
// an output takes over and what is copied first, as mlx/backend/cpu and mlx/backend/metal do.
#pragma once

#include <sstream>

#include "settings.h"
#include "views.h"

namespace rules {

inline void fresh(Replay &r) {
    for (Value *output : r.outputs) r.allocate(*output);
}

// The output lies as the input does, and in its buffer if that is free. Returns whether it was.
inline bool follow(Replay &r, Value &input) {
    bool donated = r.can_donate(input, r.out());
    if (donated) {
        r.share(r.out(), input, input.layout);
    } else {
        r.allocate(r.out(), input.layout);
    }
    return donated;
}

// The output starts as a copy of the input, and is then worked on in place.
inline void start_from(Replay &r, Value &input, bool keeps_layout) {
    if (!keeps_layout || !follow(r, input)) r.dispatches++;
}

inline void copy_unless(Replay &r, const Value &input, bool is_usable) {
    if (!is_usable) r.workspace(input->nbytes());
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
    bool rows = true, columns = true;
    for (Value *input : r.inputs) {
        if (input->node->size == 1) continue;
        vectors.push_back(input);
        bool is_whole = input->node->shape == r.out()->shape;
        rows &= is_whole && input->layout.row;
        columns &= is_whole && input->layout.column;
    }
    bool alike = !vectors.empty() && (rows || columns);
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

inline void along_rows(Replay &r) { start_from(r, r.in(), has_dense_rows(r.in())); }
inline void in_place(Replay &r) { start_from(r, r.in(), r.in().layout.row); }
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

// A row is summed in float32, unless the weights are transposed. A square shape does not tell.
template <Rule copies>
void quantized_on_cpu(Replay &r) {
    copies(r);
    bool may_be_plain = r.in(1)->shape.end()[-2] == r.in(0)->shape.back();
    if (may_be_plain) r.workspace(4 * r.out()->shape.back());
}

template <Rule copies>
void quantized_on_metal(Replay &r) {
    r.pace.is_cautious ? quantized_on_cpu<copies>(r) : copies(r);
}

// It never takes its input's buffer.
inline void scan_on_metal(Replay &r) {
    if (r.pace.is_cautious) from_dense_inputs(r);
}

// LAPACK overwrites its input.
inline void factorize(Replay &r) {
    fresh(r);
    r.workspace(r.in()->nbytes());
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

inline void matmul_on_metal(Replay &r) {
    fresh(r);
    if (r.pace.is_cautious) return copy_operands_on_cpu(r);
    for (Value *x : {&r.in(0), &r.in(1)}) {
        const Dims &strides = x->layout.strides;
        copy_unless(r, *x, strides.size() < 2 || strides.back() == 1 || strides.end()[-2] == 1);
    }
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
    for (size_t i = 1; i + 1 < x->shape.size(); i++) padded *= x->shape[i] + is.at(PADDING + i - 1);
    r.workspace(4 * std::max<int64_t>(0, padded));
    r.workspace(4 * unfolded(r));
    if (weight->itemsize != 4 || !weight.layout.row || is[GROUPS] > 1 || is[FLIPPED]) {
        r.workspace(4 * weight->size);
    }
    if (r.out()->itemsize != 4) r.workspace(4 * r.out()->size);
    r.dispatches++;
}

// It unfolds its input only if no kernel suits the channels, and large 3x3 ones go by Winograd.
inline void convolution_on_metal(Replay &r) {
    from_dense_inputs(r);
    const Dims &is = r.settings(), &kernel = r.in(1)->shape;
    int64_t from = kernel.back(), to = kernel.front() / is[GROUPS];
    bool suits = (from <= 4 || from % 16 == 0) && (to <= 16 || to % 16 == 0);
    bool is_plain = !is[FLIPPED] && !is[STRIDED] && !is[DILATED_KERNEL] && !is[DILATED_INPUT];
    bool is_ungrouped_2d = kernel.size() == 4 && is[GROUPS] == 1;
    if (is_ungrouped_2d && is_plain && kernel[1] == 3 && kernel[2] == 3 && from % 32 == 0 &&
        to % 32 == 0 && from + to >= 256 && r.in()->size >= 4096 * from) {
        r.workspace(r.in()->nbytes());  // Padded. Each 6x6 tile then becomes an 8x8 one.
        r.workspace(r.in()->nbytes() * 64 / 36);
        r.workspace(r.out()->nbytes() * 64 / 36);
    } else if (!is_ungrouped_2d && (is[DILATED_INPUT] || !suits)) {
        r.workspace(r.out()->itemsize * unfolded(r));
    }
}

// Rows longer than one block are merged through two buffers of values and two of indices.
inline void sort_on_metal(Replay &r) {
    fresh(r);
    if (r.in()->shape.empty() || r.in()->shape.at(r.settings().at(0)) <= 2048) return;
    for (int64_t itemsize : {r.in()->itemsize, r.in()->itemsize, int64_t{4}, int64_t{4}}) {
        r.workspace(itemsize * r.in()->size);
    }
}

// The scores are never written out.
inline void attention_on_metal(Replay &r) {
    fresh(r);
    for (Value *x : r.inputs) copy_unless(r, *x, x->layout.strides.back() == 1);
}

// The input's gradient takes the buffer of the input, or else of the gradient that comes in.
inline void norm_gradient_on_metal(Replay &r) {
    bool has_weight = !r.in(1)->shape.empty();
    for (Value *x : {r.inputs.front(), r.inputs.back()}) {
        if (!x->layout.row || !r.is_only_use(*x)) continue;
        if (r.out().buffer < 0) {
            r.share(r.out(), *x, x->layout);
        } else {
            has_weight = false;  // The other holds the weight's gradient before it is summed.
        }
    }
    if (has_weight) r.workspace(r.in()->nbytes());
}

inline void send(Replay &r) {
    copy_unless(r, r.in(), r.in().layout.row);
    r.share(r.out(), r.in(), r.in().layout);
}

// A sum along the first input's last axis for each element of the output.
inline double matrix_products(const Replay &r) {
    const Dims &shape = r.inputs.at(0)->node->shape;
    return double(r.outputs.at(0)->node->size) * (shape.empty() ? 1 : shape.back());
}

inline double convolution_products(const Replay &r) {
    const Node &weight = *r.inputs.at(1)->node;
    int64_t each = weight.size / std::max<int64_t>(1, weight.shape[0]);
    return double(r.outputs.at(0)->node->size) * each;
}

inline double attention_products(const Replay &r) {
    return 2.0 * r.inputs.at(0)->node->size * r.inputs.at(1)->node->shape.end()[-2];
}

constexpr Traits MULTIPLIES = {.products = matrix_products};
constexpr Traits ONCE = {.repeats = Repeats::never};
constexpr Traits ATOMIC_ON_GPU = {.repeats = Repeats::on_cpu};  // Its sums come in any order there.
constexpr Traits COMMUNICATES = {.repeats = Repeats::communicates};

struct Row {
    const char *primitives;
    Rule on_cpu, on_metal;  // Null where MLX has no such kernel.
    SettingsReader read_settings = nullptr;
    Traits traits = {};
};

inline const Row TABLE[] = {
    {"Copy StopGradient Depends", first_inputs, first_inputs},
    {"CustomTransforms", last_inputs, last_inputs},
    {"Broadcast BroadcastAxes", broadcast, broadcast},
    {"Reshape Flatten Unflatten ExpandDims Squeeze", reshape, reshape},
    {"Transpose", transpose, transpose, settings::axes},
    {"Slice", slice, slice, settings::steps},
    {"Split", split, split},
    {"AsStrided", as_strided, as_strided, settings::strides},
    {"View", reinterpret, reinterpret},
    {"Contiguous", contiguous, contiguous},
    {"Abs ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTanh AsType BitwiseInvert Ceil Conjugate "
     "ConvertFP8 Cos Cosh Erf ErfInv Exp Expm1 Floor Imag Log Log1p LogicalNot Negative Real Round "
     "Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh",
     unary, unary},
    {"Add ArcTan2 BitwiseBinary DivMod Divide Equal FloorDivide Greater GreaterEqual Less "
     "LessEqual LogAddExp LogicalAnd LogicalOr Maximum Minimum Multiply NotEqual Power Remainder "
     "Select Subtract",
     elementwise, elementwise},
    {"Compiled", compiled, compiled},
    {"Full", full, full},
    {"Arange ArgReduce DynamicSlice Gather GatherAxis NumberOfElements RandomBits Reduce "
     "SearchSorted",
     fresh, fresh},
    {"Load", fresh, fresh, nullptr, ONCE},
    {"Concatenate", concatenate, concatenate},
    {"Pad", pad, pad},
    {"SliceUpdate DynamicSliceUpdate", slice_update, slice_update},
    {"Hadamard", in_place, in_place},
    {"MaskedScatter Scatter ScatterAxis", in_place, in_place, nullptr, ATOMIC_ON_GPU},
    {"Softmax", along_rows, along_rows},
    {"LogSumExp", from_dense_rows, from_dense_rows},
    {"Scan", from_dense_inputs, scan_on_metal},
    {"FFT", fresh, from_dense_inputs},
    {"Sort Partition", sort, sort_on_metal, settings::sorted_axis},
    {"ArgSort ArgPartition", fresh, sort_on_metal, settings::sorted_axis},
    {"Matmul BlockMaskedMM GatherMM SegmentedMM", matmul_on_cpu, matmul_on_metal, nullptr,
     MULTIPLIES},
    {"AddMM", addmm_on_cpu, matmul_on_metal, nullptr, MULTIPLIES},
    {"Quantize", from_dense_inputs, from_dense_inputs},
    {"QuantizedMatmul QQMatmul", quantized_on_cpu<from_dense_inputs>,
     quantized_on_metal<from_dense_inputs>, nullptr, MULTIPLIES},
    {"GatherQMM", quantized_on_cpu<from_dense_matrices>, quantized_on_metal<from_dense_matrices>,
     nullptr, MULTIPLIES},
    {"Convolution", convolution_on_cpu, convolution_on_metal, settings::convolution,
     {.products = convolution_products}},
    {"Cholesky Inverse", in_place, nullptr, nullptr, MULTIPLIES},
    {"Eig Eigh LUF QRF SVD", factorize, nullptr, nullptr, MULTIPLIES},
    {"AllReduce", in_place, nullptr, nullptr, COMMUNICATES},
    {"AllGather ReduceScatter", from_dense_inputs, nullptr, nullptr, COMMUNICATES},
    {"Send", send, nullptr, nullptr, COMMUNICATES},
    {"Recv", fresh, fresh, nullptr, COMMUNICATES},
    {"LayerNorm RMSNorm", nullptr, along_rows},
    {"LayerNormVJP RMSNormVJP", nullptr, norm_gradient_on_metal},
    {"RoPE", nullptr, in_place},
    {"ScaledDotProductAttention", nullptr, attention_on_metal, nullptr,
     {.products = attention_products}},
    {"CustomKernel", nullptr, from_dense_inputs, nullptr, ONCE},
};

inline Operation look_up(const std::string &name) {
    for (const Row &row : TABLE) {
        std::istringstream words(row.primitives);
        for (std::string word; words >> word;) {
            if (word != name) continue;
            return {name, row.on_cpu, row.on_metal, row.read_settings, row.traits};
        }
    }
    return {name};
}

}  // namespace rules
