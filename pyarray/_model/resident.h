// Which of the arrays that a user calls resident can be taken as evaluated first. A module's
// parameters are not always plain weights: evaluating those first would hide the step's own peak.
#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

#include "rules/views.h"

// After `mx.checkpoint`, a parameter is its weight passed on once the backward pass has got there.
inline int passed_on_from(const Graph &graph, int i) {
    while (graph.nodes[i].operation && graph.nodes[i].operation->on_cpu == rules::first_inputs) {
        auto siblings = graph.outputs(i);
        i = graph.nodes[i].inputs.at(std::ranges::find(siblings, i) - siblings.begin());
    }
    return i;
}

// The products that the roots need by some way that leads through nothing resident.
inline std::vector<int> products_of_roots(const Graph &graph) {
    std::vector<bool> is_closed(graph.nodes.size());
    for (int i : graph.resident) is_closed[i] = true;
    std::vector<int> products, unread = graph.roots;
    while (!unread.empty()) {
        int i = unread.back();
        unread.pop_back();
        const Node &node = graph.nodes[i];
        if (node.operation && node.operation->traits.products) products.push_back(i);
        for (int input : node.inputs) {
            if (!is_closed[input]) unread.push_back(input);
            is_closed[input] = true;
        }
    }
    return products;
}

// After an optimizer's update, a parameter comes from the same products as the roots. It is a root.
inline void settle_resident(Graph &graph) {
    if (graph.resident.empty()) return;
    for (int &i : graph.resident) i = passed_on_from(graph, i);
    std::vector<bool> is_result(graph.nodes.size()), done;
    for (int i : products_of_roots(graph)) is_result[graph.first_sibling(i)] = true;
    for (const Node &node : graph.nodes) done.push_back(!node.operation);
    std::vector<int> consumers(graph.nodes.size());
    auto follows = [&](int i) -> bool { return is_result[graph.first_sibling(i)]; };
    for (int i : evaluation_order(graph, graph.resident, done, search_width(), consumers)) {
        if (std::ranges::any_of(graph.nodes[i].inputs, follows)) {
            is_result[graph.first_sibling(i)] = true;
        }
    }
    std::ranges::copy_if(graph.resident, std::back_inserter(graph.roots), follows);
    std::erase_if(graph.resident, follows);
}
