// What rules need of a primitive's state. Each row of the table in rules.h names its reader.
#pragma once

#include <string_view>

#include "graph.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

// MLX exports few of its primitives' types, so they are told apart by name.
struct NamedPrimitive {
    const mx::Primitive &primitive;
    std::string_view class_name;
};

// The primitive as this class of MLX's, or null if it is of another.
#define PRIMITIVE_AS(Class, named)                            \
    ((named).class_name == "mlx::core::" #Class               \
         ? static_cast<const mx::Class *>(&(named).primitive) \
         : nullptr)

// Each gives nothing for a class that it does not know, and the operation then has no rule.
namespace settings {

template <class Values>
Dims dims(const Values &values) {
    return Dims(values.begin(), values.end());
}

inline Settings axes(const NamedPrimitive &named) {
    if (auto *transpose = PRIMITIVE_AS(Transpose, named)) return dims(transpose->state());
    return std::nullopt;
}

inline Settings steps(const NamedPrimitive &named) {
    if (auto *slice = PRIMITIVE_AS(Slice, named)) return dims(std::get<2>(slice->state()));
    return std::nullopt;
}

inline Settings strides(const NamedPrimitive &named) {
    if (auto *view = PRIMITIVE_AS(AsStrided, named)) return dims(std::get<1>(view->state()));
    return std::nullopt;
}

inline Settings sorted_axis(const NamedPrimitive &named) {
    if (auto *sort = PRIMITIVE_AS(Sort, named)) return Dims{sort->state()};
    if (auto *sort = PRIMITIVE_AS(ArgSort, named)) return Dims{sort->state()};
    if (auto *sort = PRIMITIVE_AS(Partition, named)) return Dims{sort->state().second};
    if (auto *sort = PRIMITIVE_AS(ArgPartition, named)) return Dims{sort->state().second};
    return std::nullopt;
}

inline Settings reduced_axes(const NamedPrimitive &named) {
    if (auto *reduce = PRIMITIVE_AS(Reduce, named)) return dims(reduce->state().second);
    return std::nullopt;
}

// How many axes it transforms.
inline Settings fft(const NamedPrimitive &named) {
    auto *fft = PRIMITIVE_AS(FFT, named);
    if (!fft) return std::nullopt;
    return Dims{int64_t(std::get<0>(fft->state()).size())};
}

// Whether the weights are transposed, and whether the indices into them are sorted.
namespace of_product {
enum { TRANSPOSED, SORTED };
}

inline Settings product(const NamedPrimitive &named) {
    if (auto *it = PRIMITIVE_AS(QuantizedMatmul, named)) return Dims{std::get<3>(it->state()), 0};
    if (auto *it = PRIMITIVE_AS(GatherMM, named)) return Dims{0, it->state().second};
    if (auto *it = PRIMITIVE_AS(GatherQMM, named)) {
        return Dims{std::get<3>(it->state()), std::get<5>(it->state())};
    }
    return std::nullopt;
}

// The places of a convolution's settings. There is a padding for each axis.
namespace of_convolution {
enum { GROUPS, FLIPPED, STRIDED, DILATED_KERNEL, DILATED_INPUT, PLAIN_FIRST_AXIS, PADDING };
}

inline Settings convolution(const NamedPrimitive &named) {
    auto *convolution = PRIMITIVE_AS(Convolution, named);
    if (!convolution) return std::nullopt;
    auto [strides, before, after, kernel, input, groups, flipped] = convolution->state();
    auto any_above_one = [](const std::vector<int> &values) {
        return std::any_of(values.begin(), values.end(), [](int value) { return value > 1; });
    };
    Dims found = {groups, flipped, any_above_one(strides), any_above_one(kernel),
                  any_above_one(input), strides.at(0) == 1 && kernel.at(0) == 1 && !before.at(0)};
    for (size_t i = 0; i < before.size(); i++) found.push_back(before[i] + after.at(i));
    return found;
}

}  // namespace settings
