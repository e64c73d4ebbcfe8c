// The table of every primitive's rules.
#pragma once

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <string>

#include "cuts.h"
#include "linalg.h"
#include "metal/attention.h"
#include "metal/convolution.h"
#include "metal/copies.h"
#include "metal/fft.h"
#include "metal/norms.h"
#include "metal/products.h"
#include "metal/quantized.h"
#include "metal/reductions.h"

namespace rules {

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

// Five products of that size, where the forward pass has two.
inline double attention_gradient_products(const Replay &r) { return 2.5 * attention_products(r); }

constexpr Traits MULTIPLIES = {.products = matrix_products};
constexpr Traits ONCE = {.repeats = Repeats::never};
constexpr Traits ATOMIC_ON_GPU = {.repeats = Repeats::on_cpu};  // Its sums come in any order there.
constexpr Traits COMMUNICATES = {.repeats = Repeats::communicates};

struct Row {
    const char *primitives;
    Rule on_cpu, on_metal;  // Null where MLX has no such kernel.
    Cut cut = nullptr;      // Null for one that is never cut.
    SettingsReader read_settings = nullptr;
    Traits traits = {};
};

inline const Row TABLE[] = {
    {"Copy StopGradient", first_inputs, first_inputs, cuts::pointwise},
    {"Depends", first_inputs, first_inputs},
    {"CustomTransforms", last_inputs, last_inputs},
    {"Broadcast BroadcastAxes", broadcast, broadcast, cuts::broadcast},
    {"Reshape Flatten Unflatten ExpandDims Squeeze", reshape, reshape, cuts::reshape},
    {"Transpose", transpose, transpose, cuts::transpose, settings::axes},
    {"Slice", slice, slice, cuts::slice, settings::slice},
    {"Split", split, split, cuts::split, settings::along},
    {"AsStrided", as_strided, as_strided, nullptr, settings::strides},
    {"View", reinterpret, reinterpret, cuts::rows},
    {"Contiguous", contiguous, contiguous, cuts::pointwise, settings::allows_columns},
    {"Abs ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTanh AsType BitwiseInvert Ceil Conjugate "
     "ConvertFP8 Cos Cosh Erf ErfInv Exp Expm1 Floor Imag Log Log1p LogicalNot Negative Real Round "
     "Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh",
     unary, unary, cuts::pointwise},
    {"Add ArcTan2 BitwiseBinary DivMod Divide Equal FloorDivide Greater GreaterEqual Less "
     "LessEqual LogAddExp LogicalAnd LogicalOr Maximum Minimum Multiply NotEqual Power Remainder "
     "Select Subtract",
     elementwise, elementwise, cuts::pointwise},
    {"Compiled", compiled, compiled, cuts::pointwise},
    {"Full", full, metal::full, cuts::pointwise},
    {"Arange DynamicSlice NumberOfElements RandomBits SearchSorted", fresh, fresh},
    {"Gather", fresh, fresh, cuts::gather, settings::along},
    {"ArgReduce GatherAxis", fresh, fresh, cuts::other_axes, settings::along},
    {"Reduce", reduce_on_cpu, metal::reduce, cuts::reduction, settings::reduction},
    {"Load", fresh, fresh, nullptr, nullptr, ONCE},
    {"Stub", placed, placed, nullptr, settings::placement, ONCE},
    {"Read", placed, placed, nullptr, settings::placement, {.reads = Reads::whole}},
    {"ReadRows", placed, placed, nullptr, settings::placement, {.reads = Reads::rows}},
    {"Alias", alias, alias, nullptr, settings::placement},
    {"Concatenate", concatenate, concatenate, cuts::concatenate, settings::along},
    {"Pad", pad, pad, cuts::pad, settings::padding},
    {"SliceUpdate DynamicSliceUpdate", slice_update, slice_update},
    {"Hadamard", in_any_buffer, in_any_buffer, cuts::rows},
    {"MaskedScatter", in_place, metal::masked_scatter, nullptr, nullptr, ATOMIC_ON_GPU},
    {"Scatter", in_place, in_place, nullptr, nullptr, ATOMIC_ON_GPU},
    {"ScatterAxis", in_place, in_place, cuts::other_axes, settings::along, ATOMIC_ON_GPU},
    {"Softmax", along_rows, along_rows, cuts::rows},
    {"LogSumExp", from_dense_rows, from_dense_rows, cuts::rows},
    {"Scan", from_dense_inputs, metal::scan, cuts::other_axes, settings::along},
    {"FFT", fresh, metal::fft, cuts::transform, settings::transform},
    {"Sort Partition", sort, metal::sort, cuts::other_axes, settings::sorted_axis},
    {"ArgSort ArgPartition", fresh, metal::sort, cuts::other_axes, settings::sorted_axis},
    {"Matmul", matmul_on_cpu, metal::matmul, cuts::matmul, nullptr, MULTIPLIES},
    {"AddMM", addmm_on_cpu, metal::matmul, cuts::matmul, nullptr, MULTIPLIES},
    {"BlockMaskedMM", masked_matmul_on_cpu, metal::from_strided_matrices, nullptr, nullptr,
     MULTIPLIES},
    {"SegmentedMM", matmul_on_cpu, metal::from_strided_matrices, nullptr, nullptr, MULTIPLIES},
    {"GatherMM", matmul_on_cpu, metal::gather_matmul, nullptr, settings::product, MULTIPLIES},
    {"Quantize", from_dense_inputs, from_dense_inputs},
    {"QuantizedMatmul", quantized_on_cpu<from_dense_inputs>, metal::quantized_matmul,
     cuts::quantized_matmul, settings::product, MULTIPLIES},
    {"GatherQMM", quantized_on_cpu<from_dense_matrices>, metal::gather_quantized, nullptr,
     settings::product, MULTIPLIES},
    {"QQMatmul", both_quantized, both_quantized, nullptr, nullptr, MULTIPLIES},
    {"GatherQQMM", nullptr, both_quantized, nullptr, nullptr, MULTIPLIES},
    {"Convolution", convolution_on_cpu, metal::convolution, cuts::convolution,
     settings::convolution, {.products = convolution_products}},
    {"Cholesky", in_place, nullptr, nullptr, nullptr, MULTIPLIES},
    {"Inverse", linalg::inverse, nullptr, nullptr, nullptr, MULTIPLIES},
    {"Eig", linalg::eig, nullptr, nullptr, nullptr, MULTIPLIES},
    {"Eigh", linalg::eigh, nullptr, nullptr, nullptr, MULTIPLIES},
    {"LUF", linalg::lu, nullptr, nullptr, nullptr, MULTIPLIES},
    {"QRF", linalg::qr, nullptr, nullptr, nullptr, MULTIPLIES},
    {"SVD", linalg::svd, nullptr, nullptr, nullptr, MULTIPLIES},
    {"AllReduce", in_any_buffer, in_any_buffer, nullptr, nullptr, COMMUNICATES},
    {"AllGather ReduceScatter", from_dense_inputs, from_dense_inputs, nullptr, nullptr,
     COMMUNICATES},
    {"Send", send, send, nullptr, nullptr, COMMUNICATES},
    {"Recv", fresh, fresh, nullptr, nullptr, COMMUNICATES},
    {"LayerNorm RMSNorm", nullptr, metal::norm, cuts::rows},
    {"LayerNormVJP", nullptr, metal::layer_norm_gradient},
    {"RMSNormVJP", nullptr, metal::rms_norm_gradient},
    {"RoPE", nullptr, metal::rope, nullptr, settings::rotated_features},
    {"CrossEntropyVJP", nullptr, in_place},
    {"CrossEntropy", nullptr, from_dense_inputs, cuts::row_totals},
    {"GatedDeltaUpdate", nullptr, from_dense_inputs},
    {"GatedDeltaUpdateVJP", nullptr, metal::gated_delta_gradient, nullptr, nullptr, ATOMIC_ON_GPU},
    {"ScaledDotProductAttention", nullptr, metal::attention, nullptr, nullptr,
     {.products = attention_products}},
    {"ScaledDotProductAttentionVJP", nullptr, metal::attention_gradient, nullptr, nullptr,
     {.products = attention_gradient_products}},
    {"CustomKernel", nullptr, metal::custom_kernel, nullptr, settings::kernel_flags, ONCE},
};

inline Operation look_up(const std::string &name) {
    for (const Row &row : TABLE) {
        std::istringstream words(row.primitives);
        for (std::string word; words >> word;) {
            if (word != name) continue;
            return {name, row.on_cpu, row.on_metal, row.cut, row.read_settings, row.traits};
        }
    }
    return {name};
}

}  // namespace rules
