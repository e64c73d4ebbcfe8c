// The rules of operations that share their input's buffer. They are the same on every backend, and
// follow mlx/backend/common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>

#include "../replay.h"

namespace rules {

// The layout that these strides give to a part of a buffer.
inline Layout strided(const Dims &shape, Dims strides) {
    Layout layout = {{1, false, true, true}, std::move(strides)};
    int64_t forwards = 1, backwards = 1, distinct = 1;
    for (size_t i = 0, mirror = shape.size() - 1; i < shape.size(); i++, mirror--) {
        layout.column &= layout.strides[i] == forwards || shape[i] == 1;
        layout.row &= layout.strides[mirror] == backwards || shape[mirror] == 1;
        forwards *= shape[i];
        backwards *= shape[mirror];
        if (layout.strides[i] > 0) distinct *= shape[i];
        layout.data_size += std::abs(layout.strides[i]) * (shape[i] - 1);
    }
    if (!forwards) return dense(shape);
    layout.contiguous = distinct == layout.data_size;
    return layout;
}

// MLX takes a part of an array with gaps to have gaps too, unless it lies in rows or columns.
inline Layout part_of(const Value &whole, const Value &part, Dims strides) {
    Layout layout = strided(part->shape, std::move(strides));
    layout.contiguous &= whole.layout.contiguous || layout.row || layout.column;
    return layout;
}

inline void view(Replay &r, Layout layout) {
    r.share(r.out(), r.in(), std::move(layout));
    r.dispatches = 0;
}

inline void view_with(Replay &r, Dims strides) {
    Layout layout = r.in().layout;
    layout.strides = std::move(strides);
    view(r, std::move(layout));
}

inline void pass_on(Replay &r, size_t first_input) {
    for (size_t i = 0; i < r.outputs.size(); i++) {
        r.share(r.out(i), r.in(first_input + i), r.in(first_input + i).layout);
        r.out(i).is_its_source = true;
    }
    r.dispatches = 0;
}

inline void first_inputs(Replay &r) { pass_on(r, 0); }
inline void last_inputs(Replay &r) { pass_on(r, r.inputs.size() - r.outputs.size()); }

inline void broadcast(Replay &r) {
    Value &x = r.in();
    Dims strides(r.out()->shape.size() - x->shape.size());
    for (size_t i = 0; i < x->shape.size(); i++) {
        strides.push_back(x->shape[i] == 1 ? 0 : x.layout.strides[i]);
    }
    view_with(r, std::move(strides));
    if (r.out()->size > x->size) r.out().layout.row = r.out().layout.column = false;
}

inline void transpose(Replay &r) {
    Value &x = r.in();
    Dims strides;
    for (int64_t axis : r.settings()) strides.push_back(x.layout.strides.at(axis));
    Layout turned = strided(r.out()->shape, strides);
    view_with(r, std::move(strides));
    if (x.layout.contiguous && x.layout.data_size == x->size) {
        r.out().layout.row = turned.row;
        r.out().layout.column = turned.column;
    }
}

inline void slice(Replay &r) {
    Dims strides = r.in().layout.strides;
    for (size_t i = 0; i < strides.size(); i++) strides[i] *= r.settings().at(i);
    view(r, part_of(r.in(), r.out(), std::move(strides)));
}

inline void split(Replay &r) {
    for (Value *part : r.outputs) {
        r.share(*part, r.in(), part_of(r.in(), *part, r.in().layout.strides));
    }
    r.dispatches = 0;
}

// An input that does not lie in rows is copied first, and the result is a view of the copy.
inline void as_strided(Replay &r) {
    if (r.in().layout.row) return view(r, part_of(r.in(), r.out(), r.settings()));
    r.allocate(r.out(), dense(r.in()->shape));
    r.out().layout = strided(r.out()->shape, r.settings());
}

// The strides that give an array a new shape, if any can.
inline std::optional<Dims> reshaped(const Dims &shape, const Dims &own, const Dims &new_shape) {
    Dims runs, steps;  // The axes, with those joined that follow each other in memory.
    for (size_t i = 0; i < shape.size(); i++) {
        if (shape[i] == 1) continue;
        if (!runs.empty() && steps.back() == own[i] * shape[i]) {
            runs.back() *= shape[i];
            steps.back() = own[i];
        } else {
            runs.push_back(shape[i]);
            steps.push_back(own[i]);
        }
    }
    Dims strides;
    size_t run = 0;
    for (int64_t length : new_shape) {
        if (run < runs.size() && runs[run] % length == 0) {
            runs[run] /= length;
            strides.push_back(runs[run] * steps[run]);
            if (runs[run] == 1) run++;
        } else if (length == 1) {
            strides.push_back(strides.empty() ? 0 : strides.back());
        } else {
            return {};
        }
    }
    return strides;
}

// A view if strides can express the new shape, and otherwise a copy.
inline void reshape(Replay &r) {
    Value &x = r.in();
    if (x.layout.row || !x->size) return view(r, dense(r.out()->shape));
    if (auto strides = reshaped(x->shape, x.layout.strides, r.out()->shape)) {
        view_with(r, std::move(*strides));
    }
}

inline void reinterpret(Replay &r) {
    Value &x = r.in();
    if (x->itemsize == r.out()->itemsize) return view(r, x.layout);
    if (x.layout.row) return view(r, dense(r.out()->shape));
    if (x->itemsize < r.out()->itemsize || x.layout.strides.back() != 1) return;
    Dims strides = x.layout.strides;
    for (size_t i = 0; i + 1 < strides.size(); i++) strides[i] *= x->itemsize / r.out()->itemsize;
    view(r, strided(r.out()->shape, std::move(strides)));
}

inline void contiguous(Replay &r) {
    const Layout &layout = r.in().layout;
    bool is_usable = layout.row || (layout.column && r.settings().at(0));
    if (!is_usable || !r.fits(r.in(), r.out())) return;
    r.allow_for_no_reuse(r.in(), r.out());
    view(r, layout);
}

// The rules of offloading's own operations. Their settings are the bytes that they allocate, and
// then the layout of the result.
inline Layout given_layout(const Dims &settings) {
    LayoutFacts facts = {settings.at(1), bool(settings.at(2)), bool(settings.at(3)),
                         bool(settings.at(4))};
    return {facts, Dims(settings.begin() + 5, settings.end())};
}

inline void alias(Replay &r) { view(r, given_layout(r.settings())); }

inline void placed(Replay &r) {
    int64_t itemsize = r.out()->itemsize;
    r.allocate(r.out(), dense({(r.settings().at(0) + itemsize - 1) / itemsize}));
    r.out().layout = given_layout(r.settings());
}

}  // namespace rules
