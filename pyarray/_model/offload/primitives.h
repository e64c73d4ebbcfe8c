// The nodes that offloading puts into MLX's graphs.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <typeinfo>
#include <utility>
#include <vector>

#include "../boxes.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "tensors.h"

namespace offload {

// A primitive whose result has a given placement.
class Placed : public mx::UnaryPrimitive {
public:
    Placed(mx::Stream stream, mx::Shape shape, Placement placement)
        : UnaryPrimitive(stream), shape(std::move(shape)), placement(std::move(placement)) {}

    // What `rules::placed` needs.
    Dims settings() const {
        auto flags = placement.flags;
        Dims found = {int64_t(allocates()), int64_t(placement.data_size), flags.contiguous,
                      flags.row_contiguous, flags.col_contiguous};
        found.insert(found.end(), placement.strides.begin(), placement.strides.end());
        return found;
    }

    void eval_gpu(const std::vector<mx::array> &inputs, mx::array &out) override {
        eval_cpu(inputs, out);
    }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &) override {
        return {shape};
    }

protected:
    const mx::Shape shape;
    const Placement placement;

    virtual size_t allocates() const { return 0; }
};

// What the program has in place of a weight: a pending node that names it. While a budget offloads,
// graphs are pointed away from stubs before they run. If MLX does evaluate one, as it will after
// the budget's end, the stub becomes an ordinary array.
class Stub : public Placed {
public:
    const Weight weight;

    Stub(const mx::Shape &shape, Weight weight)
        : Placed(stream_for_any_thread(), shape, weight.placement), weight(std::move(weight)) {}

    const char *name() const override { return "Stub"; }

    // It reads at once. If that throws, MLX leaves the node pending.
    void eval_cpu(const std::vector<mx::array> &, mx::array &out) override {
        with_gil([&] { expose(weight, out); });
    }

private:
    size_t allocates() const override {
        return weight.tensor->kept(weight.tensor->whole()) ? 0 : weight.tensor->bytes;
    }

    // An evaluated array serves every thread, and so must its stub.
    static mx::Stream stream_for_any_thread() {
        static const mx::Stream stream = mx::new_thread_unsafe_stream(mx::Device::cpu);
        return stream;
    }
};

// The primitive of a pending node, if it is of this class.
template <class Class>
Class *pending_as(const mx::array &array) {
    if (array.status() != mx::array::unscheduled || !array.has_primitive()) return nullptr;
    mx::Primitive &primitive = array.primitive();
    return &typeid(primitive) == &typeid(Class) ? static_cast<Class *>(&primitive) : nullptr;
}

inline const Weight *weight_of(const mx::array &array) {
    const Stub *stub = pending_as<Stub>(array);
    return stub ? &stub->weight : nullptr;
}

// The node must have no siblings left.
inline void make_stub(mx::array array, Weight weight) {
    array.inputs().clear();
    array.set_tracer(false);
    array.primitive_ptr() = std::make_shared<Stub>(array.shape(), std::move(weight));
}

// Looks at its input's buffer, with an offset that counts from the input's own.
class Alias : public Placed {
public:
    using Placed::Placed;

    const char *name() const override { return "Alias"; }

    void eval_cpu(const std::vector<mx::array> &inputs, mx::array &out) override {
        Placement moved = placement;
        moved.offset += inputs[0].offset();
        moved.apply(out, inputs[0]);
    }
};

// Called on a stream's thread when a read fails there, with the file that it failed on.
using OnFailure = std::function<void(std::shared_ptr<File>, const char *message)>;

// Fills a new buffer from files, when its stream gets there.
class FromFiles : public Placed {
public:
    const Extents extents;
    const size_t bytes;

    FromFiles(mx::Stream stream, mx::Shape shape, Placement placement, Extents extents,
              size_t bytes, OnFailure on_failure)
        : Placed(stream, std::move(shape), std::move(placement)),
          extents(std::move(extents)),
          bytes(bytes),
          on_failure(std::move(on_failure)) {}

    void give(mx::array &out, const mx::array &buffer) const { placement.apply(out, buffer); }

protected:
    size_t allocates() const override { return bytes; }

    // `choose` returns the extents to read. It runs on the stream, once the inputs are ready.
    void dispatch(mx::array &out, auto choose) {
        mx::array buffer = new_buffer(bytes);
        give(out, buffer);
        auto task = [choose, to = buffer.data<char>(), bytes = bytes, on_failure = on_failure] {
            Extents chosen = choose();
            try {
                read_soonest(to, chosen, bytes);
            } catch (const WeightError &error) {
                std::memset(to, 0,
                            bytes);  // What follows still runs, and may use these as indices.
                if (!is_active) throw;
                auto has_failed = [](const Extent &each) { return each.file->has_failed(); };
                on_failure(std::ranges::find_if(chosen, has_failed)->file, error.what());
            }
        };
        mx::cpu::get_command_encoder(stream()).dispatch(std::move(task));
    }

private:
    const OnFailure on_failure;
};

// Reads a weight. A plan does that itself, ahead of the work, so MLX runs this only with no plan.
class Read : public FromFiles {
public:
    using FromFiles::FromFiles;

    const char *name() const override { return "Read"; }

    void eval_cpu(const std::vector<mx::array> &, mx::array &out) override {
        dispatch(out, [extents = extents] { return extents; });
    }
};

// Reads the rows of a table that its input names, which is a list of int32.
class ReadRows : public FromFiles {
public:
    using FromFiles::FromFiles;

    int64_t rows = 0, stride = 0;  // The table's. The second is in bytes.

    const char *name() const override { return "ReadRows"; }

    void eval_cpu(const std::vector<mx::array> &inputs, mx::array &out) override {
        size_t count = inputs[0].size(), row_bytes = bytes / count;
        dispatch(out, [=, first = inputs[0].data<int32_t>(), table = extents, rows = rows,
                       stride = stride] {
            Extents chosen;
            for (const int32_t *pick = first; pick < first + count; pick++) {
                // MLX leaves the result of an index past the end undefined.
                int64_t row = std::clamp<int64_t>(*pick + (*pick < 0 ? rows : 0), 0, rows - 1);
                append_part(chosen, table, row * stride, row_bytes);
            }
            return chosen;
        });
    }
};

}  // namespace offload
