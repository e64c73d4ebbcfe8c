// Metal's rule for convolutions: mlx/backend/metal/conv.cpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "products.h"

namespace rules::metal {

// A convolution as the kernels for images see it. In three dimensions each frame is an image.
struct Images {
    int64_t count, height, width, out_height, out_width;
    int64_t kernel_height, kernel_width, from, to;

    Images(const Dims &in, const Dims &kernel, const Dims &out)
        : count(out.size() == 5 ? out[1] : out[0]),
          height(in.end()[-3]),
          width(in.end()[-2]),
          out_height(out.end()[-3]),
          out_width(out.end()[-2]),
          kernel_height(kernel.end()[-3]),
          kernel_width(kernel.end()[-2]),
          from(kernel.back()),
          to(kernel.front()) {}
};

// The kernels that need no unfolding take channels in blocks.
constexpr int64_t CHANNELS = 16;

inline int64_t in_blocks(int64_t channels) { return divided_up(channels, CHANNELS) * CHANNELS; }
inline bool suits_as_input(int64_t channels) { return channels <= 4 || channels % CHANNELS == 0; }
inline bool suits_as_output(int64_t channels) { return channels <= 16 || channels % CHANNELS == 0; }

// The input becomes a matrix with a row for each place of the kernel, and that is multiplied.
inline void unfold(Replay &r) {
    int64_t itemsize = r.out()->itemsize;
    r.workspace(std::min(unfolded(r), r.gpu().largest_buffer / itemsize), itemsize);
    if (r.settings()[GROUPS] > 1) return r.workspace(r.in(1)->size, itemsize);
    int64_t channels = r.out()->shape.back();
    sum_in_parts(r, r.out()->size / channels, channels, r.in(1)->size / channels);
}

// A 3D convolution of one clip is a sum of 2D ones of its frames, one for each depth of the kernel.
inline bool goes_by_frames(const Dims &settings, const Dims &in, const Dims &kernel) {
    return in.size() == 5 && in[0] == 1 && kernel[1] <= 7 && settings[PLAIN_FIRST_AXIS] &&
           settings[GROUPS] == 1;
}

// Winograd's kernel computes its result in squares of this side.
constexpr int64_t WINOGRAD_TILE = 6;

// Whether a convolution of these shapes uses Winograd's kernel, given the memory for it.
inline bool suits_winograd(const Dims &is, const Dims &in, const Dims &kernel, const Dims &out) {
    if (in.size() != 4 && !goes_by_frames(is, in, kernel)) return false;
    if (is[GROUPS] > 1 || is[FLIPPED] || is[STRIDED] || is[DILATED_KERNEL] || is[DILATED_INPUT]) {
        return false;
    }
    Images it(in, kernel, out);
    return it.kernel_height == 3 && it.kernel_width == 3 && it.from % 32 == 0 && it.to % 32 == 0 &&
           it.from + it.to >= 256 && it.count * it.height * it.width >= 4096;
}

// Each 6x6 tile becomes an 8x8 one, for as many images at a time as there is room for.
inline bool try_winograd(Replay &r, const Images &it) {
    if (!suits_winograd(r.settings(), r.in()->shape, r.in(1)->shape, r.out()->shape)) return false;
    int64_t down = divided_up(it.out_height, WINOGRAD_TILE);
    int64_t across = divided_up(it.out_width, WINOGRAD_TILE);
    int64_t tiles = down * across;
    int64_t itemsize = r.in()->itemsize, filter = 64 * it.from * it.to;
    int64_t padded = (WINOGRAD_TILE * down + 2) * (WINOGRAD_TILE * across + 2) * it.from;
    int64_t room = r.gpu().working_set / 4 * 3 / itemsize - r.in()->size - r.out()->size - filter;
    int64_t images = std::min(it.count, room / (padded + 64 * tiles * (it.from + it.to)));
    if (images < it.count && images * tiles < 32) return false;
    r.workspace(filter, itemsize);
    for (int64_t size : {64 * tiles * it.from, 64 * tiles * it.to, padded}) {
        r.workspace(images * size, itemsize);
    }
    return true;
}

inline void convolve_images(Replay &r, const Images &it) {
    const Dims &is = r.settings();
    if (try_winograd(r, it)) return;
    if (!is[DILATED_INPUT] && suits_as_input(it.from) && suits_as_output(it.to)) return;
    int64_t kernel = it.kernel_height * it.kernel_width, itemsize = r.in()->itemsize;
    if (it.count * it.out_height * it.out_width < 256) {
        if (it.from % CHANNELS || it.to % CHANNELS) unfold(r);
    } else if (!is[DILATED_INPUT] && !is[STRIDED] && suits_as_output(it.to) && kernel >= 9) {
        r.workspace(it.count * it.height * it.width * in_blocks(it.from), itemsize);
        r.workspace(it.to * kernel * in_blocks(it.from), itemsize);
    }
}

// Its result is a view of one with more channels.
inline void convolve_with_padded_channels(Replay &r) {
    Dims shape = r.out()->shape;
    int64_t from = r.in()->shape.back(), to = shape.back(), itemsize = r.in()->itemsize;
    shape.back() = in_blocks(to);
    Layout layout = dense(shape);
    layout.contiguous = layout.row = layout.column = false;
    r.allocate(r.out(), std::move(layout));
    if (from % CHANNELS) r.workspace(r.in()->size / from * in_blocks(from), itemsize);
    r.workspace(r.in(1)->size / from / to * in_blocks(from) * in_blocks(to), itemsize);
}

inline void convolution(Replay &r) {
    if (!r.out()->size || !r.in()->size) return;
    const Dims &is = r.settings(), &shape = r.in()->shape, &kernel = r.in(1)->shape;
    int64_t from = kernel.back(), to = kernel.front() / is[GROUPS];
    bool is_video = shape.size() == 5, is_grouped = is[GROUPS] > 1;
    bool suits = (is_video ? from % CHANNELS == 0 : suits_as_input(from)) && suits_as_output(to);
    if (is_video && !is_grouped && !is[DILATED_INPUT] && !suits) {
        return convolve_with_padded_channels(r);
    }
    from_dense_inputs(r);
    if (shape.size() == 4 && !is_grouped) {
        return convolve_images(r, {shape, kernel, r.out()->shape});
    }
    if (is[DILATED_INPUT] || !suits) return unfold(r);
    if (!goes_by_frames(is, shape, kernel)) return;
    // Each depth copies its weights, and all their results are held until the end.
    for (int64_t depth = 0; depth < kernel[1]; depth++) {
        r.workspace(r.out()->size, r.out()->itemsize);
        r.workspace(r.in(1)->size / kernel[1], r.out()->itemsize);
        convolve_images(r, {shape, kernel, r.out()->shape});
    }
}

}  // namespace rules::metal
