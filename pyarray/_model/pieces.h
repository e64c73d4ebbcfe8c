// The nodes that cutting adds to a graph, as plain data. They hold for any graph of its structure.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "rules/rules.h"

struct Piece {
    int node;      // Past the graph's own, with its siblings after it, or else the one it replaces.
    int original;  // Whose stream and line it has, and whose primitive if it is made `again`.
    Making making;
    Dims shape;
    std::vector<int> inputs;
    Settings settings = {};  // As its operation's rule reads them. A join has where it writes.
};

// The largest thing that a region no longer makes whole.
struct Saving {
    int node, shown;  // The second has its shape as Python saw it.
    int64_t bytes, pieces = 0;
    Dims axes = {};
    bool is_sliced = false;  // Whether much of it is in no piece.
};

struct Cuts {
    std::vector<Piece> pieces;
    std::vector<Saving> savings;
};

inline const Operation &operation_of(Making making) {
    static const std::map<Making, Operation> operations = {
        {Making::slice, rules::look_up("Slice")},
        {Making::reshape, rules::look_up("Reshape")},
        {Making::broadcast, rules::look_up("Broadcast")},
        {Making::gather, rules::look_up("Gather")},
        {Making::contiguous, rules::look_up("Contiguous")},
        {Making::join,
         {.name = "Joined pieces",
          .on_cpu = rules::slice_update,
          .on_metal = rules::slice_update,
          .traits = {.writes_last_input = true}}},
    };
    return operations.at(making);
}

// The nodes that nothing refers to let go of their inputs, as MLX's do. They stay in the list.
inline void drop_unused(Graph &graph) {
    std::vector<bool> is_dropped(graph.nodes.size());
    std::vector<int> unread(graph.nodes.size());
    std::iota(unread.begin(), unread.end(), 0);
    while (!unread.empty()) {
        int first = graph.first_sibling(unread.back());
        unread.pop_back();
        auto is_used = [&](int i) { return graph.nodes[i].uses > 0; };
        if (is_dropped[first] || std::ranges::any_of(graph.outputs(first), is_used)) continue;
        is_dropped[first] = true;
        for (int i : graph.outputs(first)) {
            for (int input : graph.nodes[i].inputs) {
                if (!--graph.nodes[input].uses) unread.push_back(input);
            }
        }
    }
}

inline Node node_of(const Piece &piece, const Node &original, const Node &input) {
    Node node;
    static_cast<NodeFacts &>(node) = original;
    node.shape = piece.shape;
    node.size = size_of(whole(piece.shape));
    node.inputs = piece.inputs;
    if (piece.making == Making::again) {
        node.settings = original.settings;
        node.outputs.resize(original.outputs.size());
        std::iota(node.outputs.begin(), node.outputs.end(), piece.node);
        return node;
    }
    node.operation = &operation_of(piece.making);
    node.settings = piece.settings;
    node.dtype = input.dtype;
    node.itemsize = input.itemsize;
    return node;
}

inline Graph with_cuts(const Graph &graph, const Cuts &cuts) {
    Graph result = graph.copy_with_room_for(cuts.pieces.size());
    std::vector<Node> &nodes = result.nodes;
    for (const Piece &piece : cuts.pieces) {
        bool has_siblings = piece.making == Making::again;
        for (int i : has_siblings ? graph.outputs(piece.original) : std::span(&piece.original, 1)) {
            Node made = node_of(piece, graph.nodes[i], nodes[piece.inputs.at(0)]);
            for (int input : made.inputs) nodes[input].uses++;
            if (size_t(piece.node) < graph.nodes.size()) {
                for (int input : nodes[i].inputs) nodes[input].uses--;
                made.uses = nodes[i].uses;
                nodes[i] = std::move(made);
            } else {
                made.uses = 0;
                made.original = i;
                nodes.push_back(std::move(made));
            }
        }
    }
    if (!cuts.pieces.empty()) drop_unused(result);
    return result;
}
