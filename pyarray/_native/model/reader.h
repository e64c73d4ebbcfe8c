// Copying a pending graph out of MLX. This is the only file that knows MLX's classes.
#pragma once

#include <Python.h>
#include <cxxabi.h>

#include <memory>
#include <stdexcept>

#include "mlx/array.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "rules.h"

namespace mx = mlx::core;

// An instance of nanobind's starts with the offset of its C++ object.
inline const mx::array &unwrap(PyObject *object) {
    const char *start = reinterpret_cast<const char *>(object);
    int32_t offset = *reinterpret_cast<const int32_t *>(start + sizeof(PyObject));
    return *reinterpret_cast<const mx::array *>(start + offset);
}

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

// Thrown for a graph that another thread could be taking apart.
struct ForeignGraph {};

class Reader {
public:
    // A thread can evaluate only on its own streams. So while others are busy, a graph is safe to
    // read only if it is on this thread's.
    Reader(Graph &graph, bool others_are_busy) : graph(graph), others_are_busy(others_are_busy) {}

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
    bool others_are_busy;
    std::vector<std::pair<const mx::array *, int>> unread;
    std::unordered_map<const void *, int> buffers;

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
        if (others_are_busy && stream != mx::peek_default_stream(stream.device)) {
            throw ForeignGraph{};
        }
        node.operation = operation_of(typeid(primitive));
        node.on_gpu = stream.device.type == mx::Device::gpu;
        node.settings = settings_of(primitive, node);
        node.inputs.reserve(array.inputs().size());
        for (const mx::array &input : array.inputs()) node.inputs.push_back(add(input));
        if (array.siblings().empty()) return;
        for (const mx::array &sibling : array.siblings()) node.outputs.push_back(add(sibling));
        node.uses -= node.outputs.size();
        node.outputs.insert(node.outputs.begin() + array.sibling_position(), index);
    }

    void describe_leaf(const mx::array &array, int index, Node &node) {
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

    // MLX exports few of its primitives' types, so they are known by name and not by casting.
    static const Operation *operation_of(const std::type_info &type) {
        static auto &known = *new std::unordered_map<const std::type_info *, Operation>;
        auto [entry, is_new] = known.try_emplace(&type);
        if (is_new) {
            char *readable = abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr);
            std::string name = readable ? readable : type.name();
            std::free(readable);
            bool is_mlx = name.starts_with("mlx::core::");
            entry->second = rules::look_up(is_mlx ? name.substr(name.rfind(':') + 1) : name);
        }
        return &entry->second;
    }

    static Dims settings_of(const mx::Primitive &primitive, const Node &node) {
        auto dims = [](const auto &values) { return Dims(values.begin(), values.end()); };
        Rule rule = node.operation->on_metal;
        const std::string &name = node.operation->name;
        if (rule == rules::transpose) return dims(as<mx::Transpose>(primitive).state());
        if (rule == rules::slice) return dims(std::get<2>(as<mx::Slice>(primitive).state()));
        if (rule == rules::as_strided) {
            return dims(std::get<1>(as<mx::AsStrided>(primitive).state()));
        }
        if (rule == rules::convolution_on_metal) return convolution(as<mx::Convolution>(primitive));
        if (rule != rules::sort_on_metal) return {};
        if (name == "Sort") return {as<mx::Sort>(primitive).state()};
        if (name == "ArgSort") return {as<mx::ArgSort>(primitive).state()};
        if (name == "Partition") return {as<mx::Partition>(primitive).state().second};
        return {as<mx::ArgPartition>(primitive).state().second};
    }

    static Dims convolution(const mx::Convolution &primitive) {
        auto [strides, before, after, kernel, input, groups, flipped] = primitive.state();
        auto any_above_one = [](const std::vector<int> &values) {
            return std::any_of(values.begin(), values.end(), [](int value) { return value > 1; });
        };
        Dims settings = {groups, flipped, any_above_one(strides), any_above_one(kernel),
                         any_above_one(input)};
        for (size_t i = 0; i < before.size(); i++) settings.push_back(before[i] + after.at(i));
        return settings;
    }

    template <class Kind>
    static const Kind &as(const mx::Primitive &primitive) {
        return static_cast<const Kind &>(primitive);
    }
};
