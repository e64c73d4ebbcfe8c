// An outline is a pending graph written into two flat lists, with no allocation for each node. One
// is made before every watched evaluation. Only a few of those need a replay, and so a `Graph`.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "rules/cuts.h"

// A vector that leaves its memory to the next one. Growing an outline's lists would take a fifth of
// the time to read it, and freeing them makes `malloc` tidy up all that the evaluation has freed.
template <class T>
struct Recycled : std::vector<T> {
    Recycled() = default;
    Recycled(const Recycled &) = default;
    Recycled(Recycled &&) = default;
    Recycled &operator=(Recycled &&) = default;

    ~Recycled() {
        bool is_better = this->capacity() > spare().capacity();
        if (is_better && this->capacity() * sizeof(T) <= MOST_BYTES) this->swap(spare());
    }

    void reuse() {
        this->swap(spare());
        this->clear();
    }

    // Passes on memory that is far more than its contents need.
    void trim() {
        if (this->capacity() <= 2 * this->size()) return;
        Recycled larger = std::move(*this);
        this->assign(larger.begin(), larger.end());
    }

private:
    static constexpr size_t MOST_BYTES = 4 << 20;

    static std::vector<T> &spare() {
        static auto &vector = *new std::vector<T>;
        return vector;
    }
};

struct Outline : GraphFacts {
    // Where a run of values lies in `numbers`.
    struct Run {
        uint32_t start = 0, length = 0;
    };

    struct Entry : NodeFacts {
        Run shape, inputs, outputs;
        Run details;  // An operation's settings, or a leaf's strides.
        bool has_settings = false;
        LayoutFacts layout;
    };

    Recycled<Entry> nodes;
    Recycled<int64_t> numbers;

    std::span<const int64_t> operator[](Run run) const {
        return {numbers.data() + run.start, run.length};
    }
};

inline Graph graph_of(const Outline &outline) {
    Graph graph;
    static_cast<GraphFacts &>(graph) = outline;
    graph.nodes.reserve(outline.nodes.size());
    graph.index.reserve(outline.nodes.size() + outline.buffers.size());
    auto copy = [&](Outline::Run run, auto &to) {
        to.assign(outline[run].begin(), outline[run].end());
    };
    for (const Outline::Entry &entry : outline.nodes) {
        graph.index.emplace(entry.address, graph.nodes.size());
        Node &node = graph.nodes.emplace_back();
        static_cast<NodeFacts &>(node) = entry;
        static_cast<LayoutFacts &>(node.layout) = entry.layout;
        copy(entry.shape, node.shape);
        copy(entry.inputs, node.inputs);
        copy(entry.outputs, node.outputs);
        if (entry.has_settings) copy(entry.details, node.settings.emplace());
        if (!entry.operation) copy(entry.details, node.layout.strides);
    }
    for (const LeafBuffer &buffer : graph.buffers) graph.index.emplace(buffer.address, buffer.node);
    return graph;
}

// A hash of which operations read which, with their settings and dtypes. It leaves out the lengths
// of axes and where slices start, so all the steps of a loop usually have one form.
inline uint64_t form_of(const Outline &outline) {
    uint64_t hash = outline.is_in_transformation;
    auto put = [&](uint64_t number) { hash = std::rotl(hash, 7) + number; };
    for (const Outline::Entry &node : outline.nodes) {
        hash *= 0x9E3779B97F4A7C15;
        put(reinterpret_cast<uintptr_t>(node.operation));
        put(reinterpret_cast<uintptr_t>(node.dtype));
        put(node.shape.length << 3 | node.compares << 2 | node.layout.row << 1 |
            node.layout.contiguous);
        put(node.operation ? node.stream : node.buffer);
        for (int64_t input : outline[node.inputs]) put(input);
        if (!node.operation) continue;
        auto settings = outline[node.details];
        if (node.operation->cut == cuts::slice) settings = settings.first(settings.size() / 2);
        for (int64_t setting : settings) put(setting);
    }
    for (int root : outline.roots) put(root);
    return hash;
}

// For two outlines of one form: whether no axis of `other` is longer, and nothing in it has more
// holders. Then `other` needs no more memory than `outline`.
inline bool covers(const Outline &outline, const Outline &other) {
    auto covers_node = [&](const Outline::Entry &node, const Outline::Entry &its) {
        return node.uses >= its.uses &&
               std::ranges::equal(outline[node.shape], other[its.shape], std::greater_equal());
    };
    auto covers_buffer = [](const LeafBuffer &buffer, const LeafBuffer &its) {
        return buffer.uses >= its.uses;
    };
    return outline.pending_bytes >= other.pending_bytes &&
           std::ranges::equal(outline.buffers, other.buffers, covers_buffer) &&
           std::ranges::equal(outline.nodes, other.nodes, covers_node);
}
