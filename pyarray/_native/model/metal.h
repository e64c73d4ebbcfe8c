// The rules in which a GPU differs from the CPU. They follow mlx/backend/metal, and are unmeasured.
#pragma once

#include <bit>

#include "kernels.h"

namespace rules::metal {

// It never takes its input's buffer.
inline void scan(Replay &r) {
    if (r.pace.is_cautious) from_dense_inputs(r);
}

// Whether a kernel can reduce these axes as they lie: all that is inside the innermost is dense.
inline bool can_reduce(const Value &x, const Dims &axes) {
    const Dims &shape = x->shape, &strides = x.layout.strides;
    bool is_whole = x.layout.contiguous && x.layout.data_size == x->size;
    if (x.layout.row || (is_whole && axes.size() == shape.size())) return true;
    int64_t step = NEVER, dense = 1;
    for (int64_t axis : axes) {
        if (shape[axis] > 1 && strides[axis]) step = std::min(step, strides[axis]);
    }
    for (int64_t i = shape.size(); i-- && step > 1;) {
        if (i == axes.back() || shape[i] == 1) continue;
        if (!strides[i]) return dense > step;
        if (strides[i] != dense) break;
        dense *= shape[i];
    }
    return step > 0 && dense >= step;
}

inline void reduce(Replay &r) {
    fresh(r);
    const Dims axes = settings::reduced_axes(r.settings());
    copy_unless(r, r.in(), r.out()->size == r.in()->size || can_reduce(r.in(), axes));
}

// Several axes are transformed one by one, through one or two complex arrays.
inline void fft(Replay &r) {
    from_dense_inputs(r);
    int64_t complex_size = (r.out()->itemsize == 8 ? r.out() : r.in())->size;
    for (size_t i = 1; i < r.settings().size() && i < 3; i++) r.workspace(complex_size, 8);
}

// Rows longer than one block are merged through two buffers of values and two of indices.
inline void sort(Replay &r) {
    fresh(r);
    int64_t block = r.in()->itemsize > 4 ? 1024 : 2048;
    if (r.in()->shape.empty() || r.in()->shape.at(r.settings().at(0)) <= block) return;
    for (int64_t itemsize : {r.in()->itemsize, r.in()->itemsize, int64_t{4}, int64_t{4}}) {
        r.workspace(r.in()->size, itemsize);
    }
}

inline void from_strided_matrices(Replay &r) {
    fresh(r);
    if (r.pace.is_cautious) return copy_operands_on_cpu(r);
    for (Value *x : {&r.in(0), &r.in(1)}) {
        const Dims &strides = x->layout.strides;
        copy_unless(r, *x, strides.size() < 2 || strides.back() == 1 || strides.end()[-2] == 1);
    }
}

// Into how many sums a product of an m x k and a k x n matrix is split, or 0.
inline int64_t partial_sums(const Gpu &gpu, int64_t m, int64_t n, int64_t k) {
    int64_t side = std::max(m, n);
    if (gpu.has_neural_accelerators()) {
        if (k < 3 * side && (side > 1024 || k <= 2 * side)) return 0;
        return k <= 4096 ? 2 : divided_up(k, 4096);
    }
    int64_t most_tiles = gpu.is_large() ? 2048 : 1024;
    if (divided_up(m, 16) * divided_up(n, 16) > most_tiles || k < 128 || k < side) return 0;
    uint64_t for_each_tile = k / 16 / (divided_up(m, 32) * divided_up(n, 32));
    return std::clamp<int64_t>(std::bit_ceil(for_each_tile), 2, 32);
}

inline void matmul(Replay &r) {
    from_strided_matrices(r);
    const Dims &shape = r.out()->shape;
    int64_t m = shape.end()[-2], n = shape.back();
    if (r.gpu().is_cuda || std::min(m, n) <= 1 || r.out()->size != m * n) return;
    if (int64_t sums = partial_sums(r.gpu(), m, n, r.in()->shape.back())) {
        r.workspace(sums * m * n, 4);
    }
}

// With sorted indices, a row that several matrices multiply is first copied for each.
inline void repeat_rows(Replay &r) {
    int64_t rows = r.out()->size / std::max<int64_t>(1, r.out()->shape.back());
    int64_t size = rows * r.in()->shape.back();
    if (r.settings()[SORTED] && r.in()->shape.end()[-2] == 1 && size != r.in()->size) {
        r.workspace(size, r.in()->itemsize);
    }
}

inline void gather_matmul(Replay &r) {
    from_strided_matrices(r);
    repeat_rows(r);
}

inline void gather_quantized(Replay &r) {
    r.pace.is_cautious ? quantized_on_cpu<from_dense_matrices>(r) : from_dense_matrices(r);
    repeat_rows(r);
}

// A few long rows against plain weights are summed in parts.
inline void quantized_matmul(Replay &r) {
    r.pace.is_cautious ? quantized_on_cpu<from_dense_inputs>(r) : from_dense_matrices(r);
    const Dims &shape = r.in()->shape;
    int64_t k = shape.back();
    if (r.settings()[TRANSPOSED] || k < 1024) return;
    bool is_one_matrix = r.in(1)->shape.size() == 2 || shape.size() < 2;
    int64_t rows = is_one_matrix ? r.in()->size / k : shape.end()[-2];
    if (rows < 4) r.workspace((k > 8192 ? 32 : 8) * r.out()->size, r.out()->itemsize);
}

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

inline void unfold(Replay &r) {
    int64_t itemsize = r.out()->itemsize;
    r.workspace(std::min(unfolded(r), r.gpu().largest_buffer / itemsize), itemsize);
}

// Each 6x6 tile becomes an 8x8 one, for as many images at a time as there is room for.
inline bool try_winograd(Replay &r, const Images &it) {
    const Dims &is = r.settings();
    if (is[FLIPPED] || is[STRIDED] || is[DILATED_KERNEL] || is[DILATED_INPUT]) return false;
    if (it.kernel_height != 3 || it.kernel_width != 3 || it.from % 32 || it.to % 32) return false;
    if (it.from + it.to < 256 || it.count * it.height * it.width < 4096) return false;
    int64_t down = divided_up(it.out_height, 6), across = divided_up(it.out_width, 6);
    int64_t tiles = down * across;
    int64_t itemsize = r.in()->itemsize, filter = 64 * it.from * it.to;
    int64_t padded = (6 * down + 2) * (6 * across + 2) * it.from;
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
    // One clip is a sum of convolutions of its frames: one for each depth of the kernel, all held.
    if (!is_video || is_grouped || shape[0] > 1 || kernel[1] > 7 || !is[PLAIN_FIRST_AXIS]) return;
    for (int64_t depth = 0; depth < kernel[1]; depth++) {
        r.workspace(r.out()->size, r.out()->itemsize);
        convolve_images(r, {shape, kernel, r.out()->shape});
    }
}

// Into how many blocks the keys are cut for a few queries, or 0.
inline int64_t attention_blocks(const Gpu &gpu, const Dims &queries, const Dims &keys) {
    int64_t length = keys[2], readers = queries[1] / keys[1] * queries[2];
    if (length < (gpu.is_large() ? 1024 : keys[1] < queries[1] ? 4096 : NEVER)) return 0;
    if (gpu.chip == 's' && length > 1024 && readers > 4) {
        return length <= 8192 ? 128 : length <= 32768 ? 256 : length <= 65536 ? 512 : 1024;
    }
    if (gpu.chip != 'd') return gpu.chip == 's' || readers >= 4 ? 64 : 32;
    if (readers >= 6 && length >= 16384) return length < 65536 ? 512 : 1024;
    return readers <= 2 && length > 8192 ? 256 : 128;
}

// The scores are never written out. Arrays are batch x heads x tokens x features.
inline void attention(Replay &r) {
    const Dims &shape = r.out()->shape;
    Layout layout = dense(shape);
    if (shape[2] > 8) {  // It lies by tokens, so that joining the heads copies nothing.
        layout = strided(shape, {layout.strides[0], shape[3], shape[1] * shape[3], 1});
    } else if (int64_t blocks = attention_blocks(r.gpu(), r.in(0)->shape, r.in(1)->shape)) {
        r.workspace(blocks * r.out()->size, r.out()->itemsize);
        r.workspace(2 * blocks * r.out()->size / shape[3], 4);
    }
    r.allocate(r.out(), std::move(layout));
    for (Value *x : r.inputs) copy_unless(r, *x, x->layout.strides.back() == 1);
}

// It works on tiles of the scores, and sums the three gradients in float32.
inline void attention_gradient(Replay &r) {
    constexpr int64_t TILE = 1024;
    from_dense_inputs(r);
    const Dims &q = r.in(0)->shape, &k = r.in(1)->shape, &v = r.in(2)->shape;
    int64_t heads = q[0] * q[1], rows = std::min(q[2], TILE), columns = std::min(k[2], TILE);
    int64_t itemsize = r.in()->itemsize;
    for (int64_t each : {int64_t{4}, itemsize, itemsize}) r.workspace(heads * rows * columns, each);
    if (itemsize != 4) r.workspace((heads * rows + k[0] * k[1] * columns) * q[3], 4);
    r.workspace(heads * (rows * q[3] + columns * (k[3] + v[3])), itemsize);
    for (size_t i = 0; i < 3; i++) r.workspace(r.in(i)->size, 4);
    constexpr int KERNELS_FOR_A_TILE = 8;
    r.dispatches += KERNELS_FOR_A_TILE * divided_up(q[2], TILE) * divided_up(k[2], TILE);
}

// It sums the gradients of all but the state in float32.
inline void gated_delta_gradient(Replay &r) {
    from_dense_inputs(r);
    for (size_t i = 0; i + 1 < r.outputs.size(); i++) r.workspace(r.out(i)->size, 4);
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
}

// It takes no input's buffer. The weight's gradient is summed from 512 rows, or from all long ones.
inline void rms_norm_gradient(Replay &r) {
    fresh(r);
    Value &x = r.in();
    copy_unless(r, x, x.layout.row || r.in(2).layout.row);
    if (r.in(1)->shape.empty()) return;
    int64_t width = x->shape.back();
    r.workspace(width > 4096 ? x->size : std::min(x->size, 512 * width), x->itemsize);
}

}  // namespace rules::metal
