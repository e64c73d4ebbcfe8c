// Copying a pending graph out of MLX. Only this file, settings.h, fit/rewiring.h and chunk/making.h
// know MLX's classes.
#pragma once

#include <Python.h>
#include <cxxabi.h>

#include <memory>
#include <set>

#include "../instance.h"
#include "mlx/array.h"
#include "mlx/device.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "rules.h"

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

// Its data if it has any, since `grad` puts new nodes on the data of its arguments.
inline std::shared_ptr<void> identity_of(const mx::array &array) {
    return array.data_shared_ptr() ? array.data_shared_ptr() : node_of(array);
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

class Reader {
public:
    Size size;  // Of what it has read.

    Reader(Graph &graph, SafeStreams streams) : graph(graph), streams(std::move(streams)) {}

    int read(const mx::array &root) {
        int index = add(root);
        while (!unread.empty()) {
            auto [array, i] = unread.back();
            unread.pop_back();
            describe(*array, i);
        }
        return index;
    }

private:
    Graph &graph;
    SafeStreams streams;
    std::vector<std::pair<const mx::array *, int>> unread;
    std::unordered_map<const void *, int> buffers;
    int last_stream = -1;

    int add(const mx::array &array) {
        auto [entry, is_new] = graph.index.try_emplace(node_of(array).get(), graph.nodes.size());
        if (is_new) {
            graph.nodes.emplace_back();
            unread.emplace_back(&array, entry->second);
        }
        return entry->second;
    }

    void describe(const mx::array &array, int index) {
        Node node;
        node.address = node_of(array).get();
        node.dtype = name_of(array.dtype());
        node.itemsize = array.itemsize();
        node.size = array.size();
        node.shape.assign(array.shape().begin(), array.shape().end());
        node.uses = node_of(array).use_count();
        mx::Primitive *primitive = array.primitive_ptr().get();
        if (is_pending(array) && primitive) {
            describe_operation(array, *primitive, index, node);
        } else {
            describe_leaf(array, index, node);
        }
        graph.nodes[index] = std::move(node);
    }

    void describe_operation(const mx::array &array, mx::Primitive &primitive, int index,
                            Node &node) {
        mx::Stream stream = primitive.stream();
        if (streams && !streams->contains(stream.index)) {
            size.unsafe++;
            return;
        }
        const Class &known = class_of(typeid(primitive));
        node.operation = &known.operation;
        node.primitive = &primitive;
        node.on_gpu = stream.device.type == mx::Device::gpu;
        if (node.on_gpu && !graph.gpu) {
            static const Gpu gpu = gpu_of(stream.device);  // MLX too reads its limits once.
            graph.gpu = gpu;
        }
        node.is_traced = array.is_tracer();
        node.stream = stream.index;
        graph.has_several_streams |= last_stream >= 0 && last_stream != stream.index;
        last_stream = stream.index;
        graph.pending_bytes += std::min(node.nbytes(), NEVER / 2 - graph.pending_bytes);
        graph.kinds |= uint64_t{1} << known.operation.number % 64;
        if (SettingsReader read_settings = known.operation.read_settings) {
            node.settings = read_settings({primitive, known.name});
        }
        size.operations += !array.sibling_position();
        node.inputs.reserve(array.inputs().size());
        for (const mx::array &input : array.inputs()) node.inputs.push_back(add(input));
        if (array.siblings().empty()) return;
        for (const mx::array &sibling : array.siblings()) node.outputs.push_back(add(sibling));
        node.uses -= node.outputs.size();
        node.outputs.insert(node.outputs.begin() + array.sibling_position(), index);
    }

    void describe_leaf(const mx::array &array, int index, Node &node) {
        size.inputs++;
        graph.has_placeholder |= is_pending(array);
        const auto &data = array.data_shared_ptr();
        const void *key = identity_of(array).get();
        auto [entry, is_new] = buffers.try_emplace(key, graph.buffers.size());
        if (is_new) {
            // Memory on loan from another framework is neither counted nor reused by MLX.
            bool is_mlx = data && data->is_owned() && array.buffer().ptr();
            graph.index.try_emplace(key, index);
            int64_t bytes = is_mlx ? array.buffer_size() : 0;
            graph.buffers.push_back({bytes, is_mlx ? data.use_count() : NEVER / 2, index});
        }
        node.buffer = entry->second;
        auto flags = array.flags();
        node.layout = {Dims(array.strides().begin(), array.strides().end()),
                       int64_t(array.data_size()), flags.contiguous, flags.row_contiguous,
                       flags.col_contiguous};
    }

    static const char *name_of(mx::Dtype dtype) {
        static auto &names = *new std::map<mx::Dtype::Val, std::string>;
        std::string &name = names[dtype.val()];
        if (name.empty()) {
            std::ostringstream text;
            text << dtype;
            name = text.str();
        }
        return name.c_str();
    }

    struct Class {
        std::string name;
        Operation operation;
    };

    // An extension's primitive has no rule, whatever it is called.
    static const Class &class_of(const std::type_info &type) {
        static auto &known = *new std::unordered_map<const std::type_info *, Class>;
        auto [entry, is_new] = known.try_emplace(&type);
        if (is_new) {
            char *readable = abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr);
            std::string name = readable ? readable : type.name();
            std::free(readable);
            bool is_mlx = name.starts_with("mlx::core::");
            std::string last = name.substr(name.rfind(':') + 1);
            entry->second = {name, is_mlx ? rules::look_up(last) : Operation{name}};
            entry->second.operation.number = known.size();
        }
        return entry->second;
    }
};
