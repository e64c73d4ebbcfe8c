// A pending graph as plain data. It refers to no array, so it can be kept through an evaluation.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backends.h"
#include "boxes.h"

// How an array lies in its buffer. The fields have MLX's meanings.
struct LayoutFacts {
    int64_t data_size = 0;
    bool contiguous = false, row = false, column = false;
};

struct Layout : LayoutFacts {
    Dims strides;
};

struct Replay;
using Rule = void (*)(Replay &);

struct Graph;
struct Node;
using Cut = std::optional<Part> (*)(const Graph &, const Node &, const Box &);

struct NamedPrimitive;
using Settings = std::optional<Dims>;
using SettingsReader = Settings (*)(const NamedPrimitive &);

// Whether running an operation a second time is harmless, and gives the same bits.
enum class Repeats { always, on_cpu, never, communicates };

// What an operation reads from files.
enum class Reads { nothing, whole, rows };

struct Traits {
    double (*products)(const Replay &) = nullptr;  // Its multiply-adds, if they outweigh its data.
    Repeats repeats = Repeats::always;
    bool writes_last_input = false;  // Into the first, and touches no more than that.
    Reads reads = Reads::nothing;
};

// A class of primitives. Each rule is null if the backend's table lacks it.
struct Operation {
    std::string name;
    Rule on_cpu = nullptr, on_metal = nullptr;
    Cut cut = nullptr;                       // Null if it is never cut.
    SettingsReader read_settings = nullptr;  // Null if its rules need none.
    Traits traits = {};
    int number = 0;  // In the order that this process met them.
};

// The parts of a node that have a fixed size.
struct NodeFacts {
    const Operation *operation = nullptr;  // Null for a leaf: an array that has its data.
    const void *address = nullptr;         // These two are only to compare.
    const void *primitive = nullptr;
    bool on_gpu = false;
    bool is_traced = false;  // Then it keeps its inputs, for the transformation.
    bool compares = false;   // Its inputs, by itself or as a part of a compiled function.
    bool is_weight = false;  // An offloaded one. It is a leaf, whose memory is seen to later.
    int stream = -1;
    const char *dtype = nullptr;
    int64_t itemsize = 0, size = 0;
    long uses = 0;    // References from Python and from other nodes, in this graph or not.
    int buffer = -1;  // A leaf's.

    int64_t nbytes() const { return size * itemsize; }
};

struct Node : NodeFacts {
    Dims shape;
    std::vector<int> inputs;
    std::vector<int> outputs;  // Itself and its siblings, if it has any.
    Settings settings;         // What its rule needs of the primitive's state.
    Layout layout;             // A leaf's.
    int original = -1;  // What it repeats or is a piece of, in a graph as a plan would leave it.

    Rule rule() const {
        if (operation->read_settings && !settings) return nullptr;
        return on_gpu ? operation->on_metal : operation->on_cpu;
    }

    bool communicates() const { return operation->traits.repeats == Repeats::communicates; }
};

struct LeafBuffer {
    int64_t bytes;
    long uses;
    int node;
    const void *address;  // Only to compare.
};

// All of a graph but its nodes.
struct GraphFacts {
    std::vector<LeafBuffer> buffers;
    std::vector<int> roots, resident;
    // What is evaluated before the roots, in turn. Each has one use that ends with its stage.
    std::vector<std::vector<int>> stages;
    std::optional<Gpu> gpu;        // If any operation is on one.
    Allocator allocator = CPU_ALLOCATOR;
    bool has_placeholder = false;  // Then MLX refuses to evaluate it.
    bool has_several_streams = false, is_in_transformation = false;
    bool has_weights = false, lacks_weights = false;  // The second if one of them is not kept.
    bool has_reads = false;                           // Of whole weights.
    bool has_products = false;
    int64_t pending_bytes = 0;  // Of all its results, as if none were a view.
    int64_t row_bytes = 0;      // What it reads of tables.
};

struct Graph : GraphFacts {
    std::vector<Node> nodes;
    std::unordered_map<const void *, int> index;  // By a node's address, and by a leaf's data's.

    // For the rest of a plan, or a graph that was cut: the order that ranks have to keep, and what
    // may still be repeated, or else done in all.
    std::vector<int> communications;
    std::optional<double> spare_arithmetic, most_arithmetic;

    Graph copy_with_room_for(size_t more_nodes) const {
        Graph copy;
        copy.nodes.reserve(nodes.size() + more_nodes);
        return std::move(copy = *this);
    }

    int first_sibling(int i) const { return nodes[i].outputs.empty() ? i : nodes[i].outputs[0]; }

    // The node and its siblings. `i` must outlive the result.
    std::span<const int> outputs(const int &i) const {
        return nodes[i].outputs.empty() ? std::span(&i, 1) : std::span(nodes[i].outputs);
    }
};

// The order in which MLX's `eval_impl` runs what `roots` need and is not `done`: breadth first from
// the roots, going deeper once `width` nodes wait, and then reversed. One node stands for siblings.
// `consumers` has a zero for each node, and is left so.
inline std::vector<int> evaluation_order(const Graph &graph, const std::vector<int> &roots,
                                         const std::vector<bool> &done, size_t width,
                                         std::vector<int> &consumers) {
    std::vector<int> unread = roots;
    while (!unread.empty()) {
        int i = unread.back();
        unread.pop_back();
        if (done[i] || consumers[graph.first_sibling(i)]++) continue;
        unread.insert(unread.end(), graph.nodes[i].inputs.begin(), graph.nodes[i].inputs.end());
    }

    using Place = std::pair<const std::vector<int> *, size_t>;
    std::vector<Place> put_off = {{&roots, 0}};
    std::vector<int> order;
    for (size_t next = 0; next < order.size() || !put_off.empty();) {
        Place place;
        if (next < order.size()) {
            place = {&graph.nodes[order[next++]].inputs, 0};
        } else {
            place = put_off.back();
            put_off.pop_back();
        }
        for (auto [inputs, j] = place; j < inputs->size(); j++) {
            int input = (*inputs)[j];
            if (done[input]) continue;
            if (order.size() - next >= width) {
                put_off.emplace_back(inputs, j);
                break;
            }
            if (!--consumers[graph.first_sibling(input)]) order.push_back(input);
        }
    }
    std::reverse(order.begin(), order.end());
    return order;
}
