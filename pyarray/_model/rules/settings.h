// What rules need of a primitive's state. Each row of the table in rules.h names its reader.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "../graph.h"
#include "../offload/primitives.h"
#include "mlx/fast_primitives.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

// MLX exports few of its primitives' types, so they are told apart by name.
struct NamedPrimitive {
    mx::Primitive &primitive;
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

inline Settings placement(const NamedPrimitive &named) {
    if (!named.class_name.starts_with("offload::")) return std::nullopt;
    return static_cast<const offload::Placed &>(named.primitive).settings();
}

inline Settings axes(const NamedPrimitive &named) {
    if (auto *transpose = PRIMITIVE_AS(Transpose, named)) return dims(transpose->state());
    return std::nullopt;
}

// A step for each axis, and then where each starts.
inline Settings slice(const NamedPrimitive &named) {
    auto *slice = PRIMITIVE_AS(Slice, named);
    if (!slice) return std::nullopt;
    auto [starts, stops, steps] = slice->state();
    Dims found = dims(steps);
    found.insert(found.end(), starts.begin(), starts.end());
    return found;
}

inline Settings strides(const NamedPrimitive &named) {
    if (auto *view = PRIMITIVE_AS(AsStrided, named)) return dims(std::get<1>(view->state()));
    return std::nullopt;
}

// Whether it may leave its input in columns. The class does not tell, but can compare itself.
inline Settings allows_columns(const NamedPrimitive &named) {
    if (!PRIMITIVE_AS(Contiguous, named)) return std::nullopt;
    mx::array any({1}, mx::bool_, nullptr, {});
    mx::array known = mx::contiguous(any, true, named.primitive.stream());
    return Dims{named.primitive.is_equivalent(known.primitive())};
}

inline Settings sorted_axis(const NamedPrimitive &named) {
    if (auto *sort = PRIMITIVE_AS(Sort, named)) return Dims{sort->state()};
    if (auto *sort = PRIMITIVE_AS(ArgSort, named)) return Dims{sort->state()};
    if (auto *sort = PRIMITIVE_AS(Partition, named)) return Dims{sort->state().second};
    if (auto *sort = PRIMITIVE_AS(ArgPartition, named)) return Dims{sort->state().second};
    return std::nullopt;
}

// The axes that it works along.
inline Settings along(const NamedPrimitive &named) {
    if (auto *it = PRIMITIVE_AS(ArgReduce, named)) return Dims{it->state().second};
    if (auto *it = PRIMITIVE_AS(Concatenate, named)) return Dims{it->state()};
    if (auto *it = PRIMITIVE_AS(Split, named)) return Dims{it->state().second};
    if (auto *it = PRIMITIVE_AS(Gather, named)) return dims(it->state().first);
    if (auto *it = PRIMITIVE_AS(GatherAxis, named)) return Dims{it->state()};
    if (auto *it = PRIMITIVE_AS(ScatterAxis, named)) return Dims{it->state().second};
    if (auto *it = PRIMITIVE_AS(Scan, named)) return Dims{std::get<1>(it->state())};
    return std::nullopt;
}

// Its axes, and last whether it adds or multiplies.
inline Settings reduction(const NamedPrimitive &named) {
    auto *reduce = PRIMITIVE_AS(Reduce, named);
    if (!reduce) return std::nullopt;
    auto [kind, axes] = reduce->state();
    Dims found = dims(axes);
    found.push_back(kind == mx::Reduce::Sum || kind == mx::Reduce::Prod);
    return found;
}

// Its axes, and last whether it is an inverse.
inline Settings transform(const NamedPrimitive &named) {
    auto *fft = PRIMITIVE_AS(FFT, named);
    if (!fft) return std::nullopt;
    Dims found = dims(std::get<0>(fft->state()));
    found.push_back(std::get<1>(fft->state()));
    return found;
}

// The axes among the settings of a reduction or a transform.
inline Dims listed_axes(const Dims &settings) { return {settings.begin(), settings.end() - 1}; }

// How many features of each row it rotates.
inline Settings rotated_features(const NamedPrimitive &named) {
    if (auto *rope = PRIMITIVE_AS(fast::RoPE, named)) return Dims{std::get<1>(rope->state())};
    return std::nullopt;
}

// The booleans in a custom kernel's state. Their places in it differ between versions of MLX.
inline Settings kernel_flags(const NamedPrimitive &named) {
    auto *kernel = PRIMITIVE_AS(fast::CustomKernel, named);
    if (!kernel) return std::nullopt;
    Dims flags;
    auto note = [&]<class Field>(const Field &field) {
        if constexpr (std::is_same_v<Field, bool>) flags.push_back(field);
    };
    std::apply([&](const auto &...fields) { (note(fields), ...); }, kernel->state());
    return flags;
}

// Pairs of an axis and what goes before it.
inline Settings padding(const NamedPrimitive &named) {
    auto *pad = PRIMITIVE_AS(Pad, named);
    if (!pad) return std::nullopt;
    auto [axes, before, after] = pad->state();
    Dims found;
    for (size_t i = 0; i < axes.size(); i++) found.insert(found.end(), {axes[i], before.at(i)});
    return found;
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

// The places of a convolution's settings: those of the whole, and then those of each axis.
namespace of_convolution {
enum { GROUPS, FLIPPED, STRIDED, DILATED_KERNEL, DILATED_INPUT, PLAIN_FIRST_AXIS, OF_WHOLE };
enum { BEFORE, PADDING, STRIDE, DILATION, SPACING, OF_AXIS };

inline int64_t of_axis(const Dims &settings, size_t axis, int place) {
    return settings.at(OF_WHOLE + axis * OF_AXIS + place);
}
}  // namespace of_convolution

inline Settings convolution(const NamedPrimitive &named) {
    auto *convolution = PRIMITIVE_AS(Convolution, named);
    if (!convolution) return std::nullopt;
    auto [strides, before, after, kernel, input, groups, flipped] = convolution->state();
    auto any_above_one = [](const std::vector<int> &values) {
        return std::any_of(values.begin(), values.end(), [](int value) { return value > 1; });
    };
    Dims found = {groups, flipped, any_above_one(strides), any_above_one(kernel),
                  any_above_one(input), strides.at(0) == 1 && kernel.at(0) == 1 && !before.at(0)};
    for (size_t i = 0; i < before.size(); i++) {
        int padding = before[i] + after.at(i);
        found.insert(found.end(), {before[i], padding, strides.at(i), kernel.at(i), input.at(i)});
    }
    return found;
}

}  // namespace settings
