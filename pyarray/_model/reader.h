// Reading a pending graph into an outline. Only this file, settings.h, plan/ and offload/ know MLX's
// classes.
#pragma once

#include <Python.h>
#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "../_probe/instance.h"
#include "addresses.h"
#include "mlx/array.h"
#include "mlx/device.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "outline.h"
#include "rules/rules.h"

// Call this only for what `is_array_of` has passed.
inline const mx::array &unwrap(PyObject *object) {
    const char *start = reinterpret_cast<const char *>(object);
    int32_t offset = reinterpret_cast<Instance *>(object)->offset;
    return *reinterpret_cast<const mx::array *>(start + offset);
}

using Arrays = std::vector<const mx::array *>;

// An array is one private shared pointer, to its node.
inline const std::shared_ptr<void> &node_of(const mx::array &array) {
    static_assert(sizeof(mx::array) == sizeof(std::shared_ptr<void>));
    return reinterpret_cast<const std::shared_ptr<void> &>(array);
}

// The array of a node, if that is still alive.
inline std::optional<mx::array> array_of(const std::weak_ptr<void> &weak) {
    std::shared_ptr<void> node = weak.lock();
    return node ? std::optional(reinterpret_cast<const mx::array &>(node)) : std::nullopt;
}

// Its data if it has any, since `grad` puts new nodes on the data of its arguments.
inline std::shared_ptr<void> identity_of(const mx::array &array) {
    return array.data_shared_ptr() ? array.data_shared_ptr() : node_of(array);
}

// The array's node in the graph, or else a leaf on the same data, or -1.
inline int index_in(const Graph &graph, const mx::array &array) {
    auto found = graph.index.find(node_of(array).get());
    if (found == graph.index.end()) found = graph.index.find(identity_of(array).get());
    return found == graph.index.end() ? -1 : found->second;
}

inline bool is_pending(const mx::array &array) { return array.status() == mx::array::unscheduled; }

// MLX does not export the function that says so, but a marked array asks it.
inline bool is_in_transformation() {
    mx::array marked({}, mx::bool_, nullptr, {});
    marked.set_tracer(true);
    return marked.is_tracer();
}

inline Gpu gpu_of(mx::Device device) {
    const auto &facts = mx::device_info(device);
    auto fact = [&]<class T>(const char *name, T otherwise) {
        auto found = facts.find(name);
        const T *value = found == facts.end() ? nullptr : std::get_if<T>(&found->second);
        return value ? *value : otherwise;
    };
    return Gpu(fact("architecture", std::string()), fact("max_buffer_length", size_t(NEVER)),
               fact("max_recommended_working_set_size", size_t(NEVER)));
}

// The indices of the streams whose work no other thread can be taking apart, or nothing for all.
using SafeStreams = std::optional<std::set<int>>;

struct Size {
    int64_t operations = 0, inputs = 0;
    int64_t bytes = 0, slices = 0;
    int64_t unsafe = 0;  // The nodes that were left unread. With any, the graph is of no use.
};

inline std::string class_name_of(const mx::Primitive &primitive) {
    const char *mangled = typeid(primitive).name();
    char *readable = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    std::string name = readable ? readable : mangled;
    std::free(readable);
    return name;
}

// The classes whose settings this MLX gives in another way than their readers expect.
inline std::set<std::string> &misread_classes = *new std::set<std::string>;

// An extension's primitive has no rule, whatever it is called.
inline Operation operation_called(const std::string &class_name) {
    bool is_known = class_name.starts_with("mlx::core::") || class_name.starts_with("offload::");
    if (!is_known) return {class_name};
    std::string last = class_name.substr(class_name.rfind(':') + 1);
    return misread_classes.contains(last) ? Operation{last} : rules::look_up(last);
}

// A compiled function's name is made of those of its operations.
inline bool has_comparison(std::string_view name) {
    auto has = [&](const char *word) { return name.find(word) != name.npos; };
    return has("Equal") || has("Greater") || has("Less");
}

class Reader {
public:
    Size size;  // Of what it has read.

    Reader(Outline &outline, SafeStreams streams) : outline(outline), streams(std::move(streams)) {
        static const bool has_gpu = mx::is_available(mx::Device::gpu);
        outline.allocator = has_gpu ? GPU_ALLOCATOR : CPU_ALLOCATOR;
    }

    // Every watched evaluation waits for this, so all that it calls is inlined.
    [[gnu::flatten]] int read(const mx::array &root) {
        int index = add(root, true);
        for (size_t i = outline.nodes.size(); i < arrays.size(); i++) {
            prefetch_inputs(*arrays[i]);
            if (i + 1 < arrays.size()) prefetch_parts(*arrays[i + 1]);
            describe(*arrays[i]);
        }
        return index;
    }

private:
    using Entry = Outline::Entry;

    Outline &outline;
    SafeStreams streams;
    Arrays arrays;  // Of each node, and then of those that have an index and are not described yet.
    AddressTable known_nodes, known_buffers;
    int last_stream = -1;

    // Nodes are scattered over the heap, and most of the time goes to waiting for them.
    static void prefetch_inputs(const mx::array &array) {
        constexpr int NODE_BYTES = 384, LINE_BYTES = 64, COUNT_BYTES = 16;
        for (const mx::array &input : array.inputs()) {
            uintptr_t start = reinterpret_cast<uintptr_t>(node_of(input).get()) - COUNT_BYTES;
            for (int at = 0; at < NODE_BYTES; at += LINE_BYTES) {
                __builtin_prefetch(reinterpret_cast<const void *>(start + at));
            }
        }
    }

    static void prefetch_parts(const mx::array &array) {
        __builtin_prefetch(array.primitive_ptr().get());
        __builtin_prefetch(array.inputs().data());
        __builtin_prefetch(array.data_shared_ptr().get());
    }

    // Most nodes have one reference, so they cannot be met again. A root can be given twice.
    int add(const mx::array &array, bool is_root = false) {
        int next = arrays.size();
        bool may_be_known = is_root || node_of(array).use_count() > 1;
        int index = may_be_known ? known_nodes.find_or_add(node_of(array).get(), next) : next;
        if (index == next) arrays.push_back(&array);
        return index;
    }

    Outline::Run run_from(size_t start) const {
        return {uint32_t(start), uint32_t(outline.numbers.size() - start)};
    }

    Outline::Run write(const auto &values) {
        size_t start = outline.numbers.size();
        for (int64_t value : values) outline.numbers.push_back(value);
        return run_from(start);
    }

    Outline::Run add_all(const std::vector<mx::array> &others) {
        size_t start = outline.numbers.size();
        for (const mx::array &array : others) outline.numbers.push_back(add(array));
        return run_from(start);
    }

    void describe(const mx::array &array) {
        int index = outline.nodes.size();
        Entry &node = outline.nodes.emplace_back();
        node.address = node_of(array).get();
        node.dtype = name_of(array.dtype());
        node.itemsize = array.itemsize();
        node.size = array.size();
        node.shape = write(array.shape());
        node.uses = node_of(array).use_count();
        mx::Primitive *primitive = array.primitive_ptr().get();
        if (const offload::Weight *weight = offload::is_active ? offload::weight_of(array) : nullptr) {
            describe_weight(*weight, array.primitive_ptr().use_count() == 1, index, node);
        } else if (is_pending(array) && primitive) {
            describe_operation(array, *primitive, index, node);
        } else {
            describe_leaf(array, index, node);
        }
    }

    void describe_operation(const mx::array &array, mx::Primitive &primitive, int index,
                            Entry &node) {
        mx::Stream stream = primitive.stream();
        if (streams && !streams->contains(stream.index)) {
            size.unsafe++;
            return;
        }
        const Class &known = class_of(primitive);
        node.operation = &known.operation;
        node.primitive = &primitive;
        node.on_gpu = stream.device.type == mx::Device::gpu;
        if (node.on_gpu && !outline.gpu) {
            static const Gpu gpu = gpu_of(stream.device);  // MLX too reads its limits once.
            outline.gpu = gpu;
        }
        node.is_traced = array.is_tracer();
        node.compares = known.is_compiled ? has_comparison(primitive.name()) : known.compares;
        node.stream = stream.index;
        outline.has_several_streams |= last_stream >= 0 && last_stream != stream.index;
        last_stream = stream.index;
        outline.pending_bytes += std::min(node.nbytes(), NEVER / 2 - outline.pending_bytes);
        if (SettingsReader read_settings = known.operation.read_settings) {
            Settings settings = read_settings({primitive, known.name});
            if ((node.has_settings = settings.has_value())) node.details = write(*settings);
        }
        outline.has_products |= known.operation.traits.products != nullptr;
        outline.has_reads |= known.operation.traits.reads == Reads::whole;
        if (known.operation.traits.reads == Reads::rows) outline.row_bytes += node.nbytes();
        size.operations += !array.sibling_position();
        node.inputs = add_all(array.inputs());
        if (array.siblings().empty()) return;
        node.outputs = add_all(array.siblings());
        node.uses -= node.outputs.length++;
        size_t own_place = node.outputs.start + array.sibling_position();
        outline.numbers.insert(outline.numbers.begin() + own_place, index);
    }

    void describe_leaf(const mx::array &array, int index, Entry &node) {
        size.inputs++;
        outline.has_placeholder |= is_pending(array);
        const auto &data = array.data_shared_ptr();
        const void *address = data ? data.get() : node.address;
        int next = node.buffer = outline.buffers.size();
        if (data.use_count() > 1) node.buffer = known_buffers.find_or_add(address, next);
        if (node.buffer == next) {
            // Memory on loan from another framework is neither counted nor reused by MLX.
            bool is_mlx = data && data->is_owned() && array.buffer().ptr();
            int64_t bytes = is_mlx ? array.buffer_size() : 0;
            long uses = is_mlx ? data.use_count() : NEVER / 2;
            outline.buffers.push_back({bytes, uses, index, address});
        }
        auto flags = array.flags();
        node.details = write(array.strides());
        node.layout = {int64_t(array.data_size()), flags.contiguous, flags.row_contiguous,
                       flags.col_contiguous};
    }

    void describe_weight(const offload::Weight &weight, bool is_only_stub, int index, Entry &node) {
        node.is_weight = outline.has_weights = true;
        outline.lacks_weights |= !weight.kept();
        node.buffer = outline.buffers.size();
        bool is_alone = is_only_stub && weight.tensor.use_count() == 1 && node.uses == 1;
        int64_t bytes = is_alone ? weight.tensor->kept_bytes() : 0;
        outline.buffers.push_back({bytes, is_alone ? 1 : NEVER / 2, index, node.address});
        auto &[_, strides, flags, data_size] = weight.placement;
        node.details = write(strides);
        node.layout = {int64_t(data_size), flags.contiguous, flags.row_contiguous,
                       flags.col_contiguous};
    }

    static const char *name_of(mx::Dtype dtype) {
        static auto &names = *new std::array<std::string, 256>;
        std::string &name = names.at(size_t(dtype.val()));
        if (name.empty()) name = spelled(dtype);
        return name.c_str();
    }

    [[gnu::noinline]] static std::string spelled(mx::Dtype dtype) {
        std::ostringstream text;
        text << dtype;
        return text.str();
    }

    struct Class {
        std::string name;
        Operation operation;
        bool is_compiled, compares;
    };

    static const Class &class_of(const mx::Primitive &primitive) {
        static auto &table = *new AddressTable;
        static auto &known = *new std::vector<std::unique_ptr<Class>>;
        size_t index = table.find_or_add(&typeid(primitive), known.size());
        if (index == known.size()) known.push_back(new_class(primitive, index + 1));
        return *known[index];
    }

    [[gnu::noinline]] static std::unique_ptr<Class> new_class(const mx::Primitive &primitive,
                                                              int number) {
        std::string name = class_name_of(primitive);
        auto made = std::make_unique<Class>(Class{name, operation_called(name),
                                                  name == "mlx::core::Compiled",
                                                  has_comparison(name)});
        made->operation.number = number;
        return made;
    }
};

inline Arrays pending_among(Arrays arrays) {
    std::erase_if(arrays, [](const mx::array *array) { return !is_pending(*array); });
    return arrays;
}

// It has no nodes if nothing is pending.
inline Outline outline_of(const Arrays &roots) {
    Outline outline;
    Arrays pending = pending_among(roots);
    if (pending.empty()) return outline;
    Reader reader(outline, std::nullopt);
    outline.nodes.reuse();
    outline.numbers.reuse();
    for (const mx::array *root : pending) outline.roots.push_back(reader.read(*root));
    outline.is_in_transformation = is_in_transformation();
    outline.nodes.trim();
    outline.numbers.trim();
    return outline;
}

// The array of each node, or nothing if the graph is no longer as it was read. These point into the
// graph, so changing an edge changes the array that was found through it.
inline std::optional<Arrays> arrays_of(const Outline &outline, const Arrays &roots) {
    Arrays arrays(outline.nodes.size());
    auto matches = [&](int64_t i, const mx::array &array) {
        if (!arrays[i]) arrays[i] = &array;
        return node_of(array).get() == outline.nodes[i].address;
    };
    auto is_root = [&](int i, const mx::array *root) { return matches(i, *root); };
    if (!std::ranges::equal(outline.roots, pending_among(roots), is_root)) return {};
    for (size_t i = 0; i < arrays.size(); i++) {  // Each comes after a node that refers to it.
        const Outline::Entry &node = outline.nodes[i];
        if (node.is_weight && !offload::weight_of(*arrays[i])) return {};
        if (!node.operation) continue;
        if (!std::ranges::equal(outline[node.inputs], arrays[i]->inputs(), matches)) return {};
        if (!node.outputs.length) continue;
        if (arrays[i]->siblings().size() + 1 != node.outputs.length) return {};
        for (const mx::array &sibling : arrays[i]->siblings()) {
            if (!matches(outline[node.outputs][sibling.sibling_position()], sibling)) return {};
        }
    }
    return arrays;
}
