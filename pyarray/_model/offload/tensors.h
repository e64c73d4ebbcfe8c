// A tensor is what would be one buffer in plain MLX: bytes in files, of which parts may be *kept*
// in memory. A weight is a way to look at a tensor. The GIL guards all of this, but a tensor can
// die on any thread.
#pragma once

#include <algorithm>
#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../backends.h"
#include "mlx/array.h"
#include "mlx/device.h"
#include "spill.h"

namespace mx = mlx::core;

namespace offload {

// A smaller tensor is not worth offloading, and is evaluated as usual.
constexpr size_t SMALL_BYTES = 4 << 10;

// Whether a budget is offloading. At other times a weight is an operation like any other.
inline std::atomic<bool> is_active;
// It ticks at each evaluation that uses weights.
inline int64_t now = 1;
// What all tensors would take in memory.
inline std::atomic<int64_t> all_bytes;

inline int64_t allocated_for(size_t bytes) {
    static const size_t page = mx::is_available(mx::Device::gpu) ? GPU_ALLOCATOR.page : 1;
    return bytes > page ? (bytes + page - 1) / page * page : bytes;
}

// Some of a tensor's bytes.
struct Span {
    size_t start, bytes;

    auto operator<=>(const Span &) const = default;
};

// How an array lies in a buffer. MLX picks kernels by this, so the same bits need the same one.
struct Placement {
    int64_t offset;  // In bytes.
    mx::Strides strides;
    mx::array::Flags flags;
    size_t data_size;

    static Placement of(const mx::array &array) {
        return {array.offset(), array.strides(), array.flags(), array.data_size()};
    }

    // That of an array on a new buffer of its own.
    static Placement dense(const mx::array &array) {
        bool is_line = array.size() <= 1 || array.size() == size_t(std::ranges::max(array.shape()));
        mx::array like(array.shape(), array.dtype(), nullptr, {});
        return {0, like.strides(), {true, true, is_line}, array.size()};
    }

    Placement from(size_t start) const {
        return {offset - int64_t(start), strides, flags, data_size};
    }

    // Makes `array` look at the buffer that `owner` has.
    void apply(mx::array &array, const mx::array &owner) const {
        mx::array bytes({}, mx::uint8, nullptr, {});  // MLX counts an offset in elements.
        bytes.copy_shared_buffer(owner, {}, flags, 1, offset - owner.offset());
        array.copy_shared_buffer(bytes, strides, flags, data_size);
    }

    Span span(const mx::array &array) const {
        if (!array.size()) return {0, 0};
        int64_t first = offset, last = offset;
        for (size_t i = 0; i < strides.size(); i++) {
            (strides[i] < 0 ? first : last) += strides[i] * (array.shape(i) - 1) * array.itemsize();
        }
        return {size_t(first), last - first + array.itemsize()};
    }
};

// The array that owns a new buffer. Its shape means nothing.
inline mx::array new_buffer(size_t bytes) {
    return mx::array(mx::allocator::malloc(bytes), {}, mx::uint8);
}

// What is known of one span of a tensor.
struct Part {
    std::optional<mx::array> kept;
    int64_t last_use = 0, period = NEVER;  // The second is the time between its last two uses.
    uint32_t priority = 0;                 // Among equals.

    // Then evicting it would give nothing back, and could lose a write through a NumPy view.
    bool is_shared() const { return kept->data_shared_ptr().use_count() > 1; }
};

struct Tensor : std::enable_shared_from_this<Tensor> {
    const size_t bytes;
    Extents extents;  // There are none while only a kept copy has its value.
    std::map<Span, Part> parts;

    Tensor(size_t bytes, Extents extents) : bytes(bytes), extents(std::move(extents)) {
        all_bytes += allocated_for(bytes);
    }
    Tensor(const Tensor &) = delete;
    ~Tensor() { all_bytes -= allocated_for(bytes); }

    Span whole() const { return {0, bytes}; }

    const mx::array *kept(Span span) const {
        auto found = parts.find(span);
        return found != parts.end() && found->second.kept ? &*found->second.kept : nullptr;
    }

    int64_t kept_bytes() const {
        int64_t total = 0;
        for (auto &[_, part] : parts) total += part.kept ? part.kept->buffer_size() : 0;
        return total;
    }

    // The same as that of any ordinary array on its buffer.
    const void *address() const {
        const mx::array *copy = kept(whole());
        return copy ? static_cast<const void *>(copy->data_shared_ptr().get()) : this;
    }

    // A copy of the whole takes the place of any others.
    void keep(Span span, mx::array buffer) {
        if (span == whole()) std::erase_if(parts, [&](auto &each) { return each.first != span; });
        parts[span].kept = std::move(buffer);
        if (!std::exchange(is_listed, true)) listed.push_back(weak_from_this());
    }

    void spill() {
        if (!extents.empty() || !bytes) return;
        Extent extent = Spill::reserve(bytes);
        Spill::write(extent, kept(whole())->data<char>());
        extents = {extent};
    }

    void evict(Span span) {
        spill();
        parts.at(span).kept.reset();
    }

    // Those that have a kept part.
    static std::vector<std::shared_ptr<Tensor>> in_memory() {
        std::vector<std::shared_ptr<Tensor>> found;
        std::erase_if(listed, [&](const std::weak_ptr<Tensor> &each) {
            auto tensor = each.lock();
            if (tensor && (tensor->is_listed = tensor->kept_bytes())) found.push_back(tensor);
            return !tensor || !tensor->is_listed;
        });
        return found;
    }

private:
    static inline auto &listed = *new std::vector<std::weak_ptr<Tensor>>;
    bool is_listed = false;
};

struct Weight {
    std::shared_ptr<Tensor> tensor;
    Placement placement;
    Span span;  // What to read for it, unless the whole tensor is kept.

    // Views with gaps lie among each other, so those that cover most of a tensor share one read.
    Weight(std::shared_ptr<Tensor> of, Placement placement, const mx::array &array)
        : tensor(std::move(of)), placement(placement), span(placement.span(array)) {
        if (span.bytes > array.nbytes() && 2 * span.bytes > tensor->bytes) span = tensor->whole();
    }

    // A tensor of its own, for an array whose elements lie in these extents in order.
    static Weight in_files(Extents extents, const mx::array &array) {
        auto tensor = std::make_shared<Tensor>(array.nbytes(), std::move(extents));
        return {tensor, Placement::dense(array), array};
    }

    Span source() const { return tensor->kept(tensor->whole()) ? tensor->whole() : span; }
    const mx::array *kept() const { return tensor->kept(source()); }

    bool was_just_used() const {
        return std::ranges::any_of(tensor->parts,
                                   [](auto &it) { return it.second.last_use >= now - 1; });
    }
};

using Spans = std::vector<std::pair<std::shared_ptr<Tensor>, Span>>;

// Reads the spans and keeps them, or keeps none. It lets go of the GIL meanwhile.
inline void read_and_keep(const Spans &spans) {
    std::vector<mx::array> buffers;
    std::vector<Reading> readings;
    for (auto &[tensor, span] : spans) {
        char *to = buffers.emplace_back(new_buffer(span.bytes)).data<char>();
        readings.emplace_back(to, part_of(tensor->extents, span.start, span.bytes), span.bytes);
    }
    without_gil([&] {
        for (Reading &reading : readings) reading.finish();
    });
    for (size_t i = 0; i < spans.size(); i++) {
        auto &[tensor, span] = spans[i];
        if (!tensor->kept(tensor->whole())) tensor->keep(span, buffers[i]);
    }
}

// Gives `array` the weight's data for good. The program can then write to that through NumPy, and
// every view of the tensor must see it. So the whole tensor is kept, and its files no longer count.
inline void expose(const Weight &weight, mx::array &array) {
    Tensor &tensor = *weight.tensor;
    if (!tensor.kept(tensor.whole())) read_and_keep({{weight.tensor, tensor.whole()}});
    weight.placement.apply(array, *tensor.kept(tensor.whole()));
    tensor.extents.clear();
}

}  // namespace offload
