// Reading only the rows that are picked: an embedding's tokens, or the experts that a token is
// routed to. `gather(table, picks)` becomes `gather(those rows, 0 1 2...)`, with the same
// primitive.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "derived.h"
#include "mlx/ops.h"

namespace offload {

// A node's inputs from `first` up to `end` are tables, and its last input picks rows of them. A
// lookup along several axes has an input for each, and its rows are all their combinations.
struct Tables {
    size_t first, end;
    int64_t rows, picks;

    // With no more picks than that, Metal chooses the same kernel for the rows as for the table.
    bool is_worth_narrowing() const { return 0 < picks && picks < rows && rows <= INT32_MAX; }
};

inline std::optional<Tables> tables_of(const Outline &outline, const Entry &node) {
    if (!node.operation) return {};
    size_t count = node.inputs.length;
    auto input = [&](size_t place) -> const Entry & { return input_of(outline, node, place); };
    auto rows = [&](size_t k) { return input(k).shape.length ? outline[input(k).shape][0] : 0; };
    if (is_lookup(outline, node)) {
        auto axes = outline[input(0).shape].first(count - 1);
        int64_t all = std::accumulate(axes.begin(), axes.end(), int64_t(1), std::multiplies());
        return Tables{0, 1, all, input(1).size};
    }
    Rule rule = node.operation->on_metal;
    if (rule != rules::metal::gather_matmul && rule != rules::metal::gather_quantized) return {};
    // The inputs are the tokens, the tables, the picks among the first and those among the second.
    bool is_usual = count >= 4 && input(1).shape.length == 3 &&
                    input(count - 1).dtype == std::string_view("uint32") &&
                    input(count - 2).dtype == input(count - 1).dtype;
    for (size_t k = 2; is_usual && k < count - 2; k++) is_usual = rows(k) == rows(1);
    if (!is_usual) return {};
    return Tables{1, count - 2, rows(1), input(count - 1).size};
}

// Only the CPU reads files. A stream belongs to a thread, so call this on the one that evaluates.
inline mx::Stream stream_to_read_for(const mx::array &reader) {
    mx::Stream stream = reader.primitive().stream();
    return stream.device == mx::Device::cpu ? stream : mx::default_stream(mx::Device::cpu);
}

class Narrowing {
public:
    Narrowing(mx::array node, Tables tables, OnFailure on_failure)
        : node(std::move(node)), tables(tables), on_failure(std::move(on_failure)) {}

    // Returns whether it changed the node.
    bool apply() {
        std::vector<mx::array> &inputs = node.inputs();
        std::span wholes = std::span(inputs).subspan(tables.first, tables.end - tables.first);
        if (!tables.is_worth_narrowing() || std::ranges::none_of(wholes, row_bytes)) return false;
        if (!tables.first && read_in_its_place()) return true;
        if (!tables.first && inputs.size() > 2) return false;
        mx::Stream stream = node.primitive().stream();
        mx::array picks = as_list(inputs.back());
        for (mx::array &whole : wholes) {
            whole = row_bytes(whole) ? rows_of(whole, picks) : mx::take(whole, picks, 0, stream);
        }
        std::vector<uint32_t> places(tables.picks);
        std::iota(places.begin(), places.end(), 0);
        inputs.back() = mx::array(places.begin(), inputs.back().shape(), mx::uint32);
        return true;
    }

private:
    mx::array node;
    Tables tables;
    OnFailure on_failure;

    mx::array as_list(const mx::array &picks) const {
        mx::Stream stream = node.primitive().stream();
        return mx::contiguous(mx::astype(mx::flatten(picks, stream), mx::int32, stream), false,
                              stream);
    }

    // A lookup of whole rows that have no gaps needs nothing but the read.
    bool read_in_its_place() {
        const mx::array table = node.inputs()[0];
        const Weight *weight = weight_of(table);
        size_t bytes = table.nbytes() / tables.rows;
        if (!weight || !weight->placement.flags.row_contiguous ||
            node.nbytes() != tables.picks * bytes) {
            return false;
        }
        mx::Stream s = node.primitive().stream();
        mx::array picks = as_list(node.inputs()[1]);
        for (size_t k = 2; k < node.inputs().size(); k++) {
            mx::array length(table.shape(k - 1));
            mx::array within = mx::remainder(as_list(node.inputs()[k]), length, s);
            picks = mx::add(mx::multiply(picks, length, s), within, s);
        }
        node.primitive_ptr() = read_of(table, node.shape(), Placement::dense(node), bytes, bytes);
        node.inputs() = {picks};
        return true;
    }

    std::shared_ptr<ReadRows> read_of(const mx::array &table, const mx::Shape &shape,
                                      const Placement &placement, size_t row_bytes,
                                      size_t stride) const {
        const Weight &weight = *weight_of(table);
        Span span = weight.placement.span(table);
        Extents extents = part_of(weight.tensor->extents, span.start, span.bytes);
        auto read = std::make_shared<ReadRows>(stream_to_read_for(node), shape, placement, extents,
                                               tables.picks * row_bytes, on_failure);
        read->rows = tables.rows;
        read->stride = stride;
        return read;
    }

    // MLX casts a table to the dtype of the tokens.
    static bool is_cast(const mx::array &table) {
        return is_pending(table) && table.has_primitive() && node_of(table).use_count() == 1 &&
               table.primitive().name() == std::string_view("AsType");
    }

    // The bytes from a row's first element to its last, or 0 if the table is not to be read by
    // rows.
    static size_t row_bytes(const mx::array &table) {
        const Weight *weight = weight_of(is_cast(table) ? table.inputs()[0] : table);
        if (!weight || weight->kept() || weight->tensor->bytes < SMALL_BYTES) return 0;
        const Placement &placement = weight->placement;
        int64_t elements = 1;
        for (size_t i = 1; i < table.ndim(); i++) {
            if (placement.strides[i] < 0) return 0;
            elements += placement.strides[i] * (table.shape(i) - 1);
        }
        // A cast lays out a table with gaps in another way than its rows, which have none.
        bool is_alike = !is_cast(table) || placement.flags.contiguous;
        size_t itemsize = (is_cast(table) ? table.inputs()[0] : table).itemsize();
        return is_alike && table.size() && elements <= placement.strides[0] ? elements * itemsize
                                                                            : 0;
    }

    mx::array rows_of(const mx::array &table, const mx::array &picks) const {
        mx::Shape shape = table.shape();
        shape[0] = tables.picks;
        if (is_cast(table)) {
            return {
                shape, table.dtype(), table.primitive_ptr(), {rows_of(table.inputs()[0], picks)}};
        }
        const Weight &weight = *weight_of(table);
        Dims strides(weight.placement.strides.begin(), weight.placement.strides.end());
        strides[0] = row_bytes(table) / table.itemsize();
        Layout layout = rules::strided(Dims(shape.begin(), shape.end()), strides);
        Placement placement = {0,
                               {strides.begin(), strides.end()},
                               {layout.contiguous, layout.row, layout.column},
                               size_t(layout.data_size)};
        size_t stride = weight.placement.strides[0] * table.itemsize();
        auto read = read_of(table, shape, placement, row_bytes(table), stride);
        return {shape, table.dtype(), read, {picks}};
    }
};

}  // namespace offload
