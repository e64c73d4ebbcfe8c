// Keeping the order in which floats are added. MLX picks a sum's kernel by how its input lies in
// memory, and a piece can lie differently from the whole: one channel of an image is dense, where
// the image's channels were interleaved. In another order, a long sum can move by several percent.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "../replay.h"
#include "../rules/cuts.h"

// What decides that order, as in `get_reduction_plan` of mlx/backend/common/reduce.cpp.
struct SumOrder {
    Dims axes;          // The reduced ones, outermost in memory first.
    int64_t dense_run;  // How many terms in a row are added as vectors, or 1.

    bool operator==(const SumOrder &) const = default;
};

inline SumOrder order_of_sum(const Node &sum, const Value &input) {
    const Dims &shape = input->shape, &strides = input.layout.strides;
    Dims axes = settings::listed_axes(*sum.settings);
    bool is_all = axes.size() == shape.size();
    std::erase_if(axes, [&](int64_t axis) { return shape[axis] == 1; });
    auto outwards = [&](int64_t axis) { return strides[axis] ? strides[axis] : NEVER; };
    std::stable_sort(axes.begin(), axes.end(),
                     [&](int64_t a, int64_t b) { return outwards(a) > outwards(b); });
    if (is_all && input.layout.contiguous && input.layout.data_size == input->size) {
        return {axes, input->size};
    }
    int64_t run = 1;
    for (size_t k = axes.size(); k-- && strides[axes[k]] == run;) {
        // In an array that lies in rows, MLX joins only axes that are neighbours in its shape.
        bool is_apart = input.layout.row && run > 1 && axes[k] + 1 != axes[k + 1];
        if (is_apart) break;
        run *= shape[axes[k]];
    }
    return {axes, run};
}

inline bool adds_floats(const Node &node) {
    return node.operation->cut == cuts::reduction && node.rule() &&
           !cuts::reduces_in_any_order(node);
}

// The order of each sum of floats in a graph, to compare with the same graph in pieces.
class SumOrders {
public:
    explicit SumOrders(const Graph &graph) : graph(graph), lies_in_rows(graph.nodes.size()) {
        Replay replay(graph, {.lag = Lag::none});
        replay.evaluate();
        for (int i : replay.order) {
            const Node &node = graph.nodes[i];
            if (adds_floats(node)) orders[i] = order_of_sum(node, replay.values[node.inputs[0]]);
        }
        for (size_t i = 0; i < graph.nodes.size(); i++) {
            lies_in_rows[i] = replay.values[i].layout.row;
        }
    }

    // The nodes to leave as they are, since with these cuts some sum would have another order.
    std::vector<int> to_leave_whole(const Graph &cut) const {
        if (orders.empty()) return {};
        Replay replay(cut, {.lag = Lag::none});
        replay.evaluate();
        std::set<int> found;
        for (int i : replay.order) {
            const Node &node = cut.nodes[i];
            int original = node.original < 0 ? i : node.original;
            if (!adds_floats(node)) continue;
            if (order_of_sum(node, replay.values[node.inputs[0]]) == orders.at(original)) continue;
            add_with_its_layout(original, found);
        }
        return {found.begin(), found.end()};
    }

private:
    const Graph &graph;
    std::map<int, SumOrder> orders;
    std::vector<bool> lies_in_rows;

    // Joined pieces lie in rows. So the sum keeps its order if it is whole, and so is each node
    // before it that lies in another way.
    void add_with_its_layout(int sum, std::set<int> &found) const {
        for (std::vector<int> unread = {sum}; !unread.empty();) {
            int i = unread.back();
            unread.pop_back();
            if (!found.insert(i).second) continue;
            for (int input : graph.nodes[i].inputs) {
                if (graph.nodes[input].operation && !lies_in_rows[input]) unread.push_back(input);
            }
        }
    }
};
