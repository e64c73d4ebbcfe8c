// A box is a part of an array: a range along each of its axes.
#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

using Dims = std::vector<int64_t>;

struct Range {
    int64_t start = 0, stop = 0;

    int64_t length() const { return stop - start; }
    Range moved(int64_t by) const { return {start + by, stop + by}; }
    auto operator<=>(const Range &) const = default;
};

using Box = std::vector<Range>;

inline int64_t divided_up(int64_t length, int64_t each) { return (length + each - 1) / each; }

inline Box whole(const Dims &shape) {
    Box box;
    box.reserve(shape.size());
    for (int64_t length : shape) box.push_back({0, length});
    return box;
}

inline Dims shape_of(const Box &box) {
    Dims shape;
    shape.reserve(box.size());
    for (Range range : box) shape.push_back(range.length());
    return shape;
}

inline int64_t size_of(const Box &box) {
    int64_t size = 1;
    for (Range range : box) size *= range.length();
    return size;
}

inline void widen(std::optional<Box> &box, const Box &other) {
    if (!box) box = other;
    for (size_t k = 0; k < other.size(); k++) {
        Range &range = (*box)[k];
        range = {std::min(range.start, other[k].start), std::max(range.stop, other[k].stop)};
    }
}

// What gives a piece its value. `again` is the primitive of the node that it is a piece of. The
// others are MLX's functions, for the primitives that keep a shape of their own.
enum class Making { again, slice, reshape, broadcast, gather, join, contiguous };

// How to compute a box of a node.
struct Part {
    Box box;                                      // What that gives. It can be more than was asked.
    std::vector<std::optional<Box>> inputs = {};  // What it reads of each, if anything.
    Making making = Making::again;
    std::optional<Dims> settings = {};  // Unless it is made `again`.
    size_t first_input = 0;             // The one that `inputs` starts at.
};
