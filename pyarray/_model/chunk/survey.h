// What cutting needs to know of each node of a graph. The sizes are from a replay.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "../rules/cuts.h"
#include "../rules/kernels.h"

struct Facts {
    int place = -1;                    // In an order that has each node after its inputs.
    int64_t allocates = 0;             // Less than its buffer, if it takes over an input's.
    int64_t bytes = 0, workspace = 0;  // Neither, for a view.
    int64_t weight = 0;  // The buffer that it is or looks at, if pieces could stand in for that.
    bool is_held = false;  // It or a sibling, by Python or by another graph. It is made whole.
    bool can_be_cut = false;
    std::vector<int> readers;
};

class Survey {
public:
    const Graph &graph;
    std::vector<Facts> facts;
    std::vector<int> order;  // Of the nodes that the evaluation computes.
    int64_t largest = 0;     // The most that cutting one node could save.
    int64_t resident_bytes;

    explicit Survey(const Graph &graph) : graph(graph), facts(graph.nodes.size()) {
        Replay replay(graph, {.lag = Lag::none, .is_cautious = true});
        resident_bytes = replay.resident_bytes;
        for (int root : graph.roots) replay.values[root].uses++;
        for (int i : replay.order_for(graph.roots)) add(replay, i);
        for (int i : order) {
            const Node &node = graph.nodes[i];
            Facts &its = facts[i];
            for (int j : graph.outputs(i)) its.is_held |= replay.values[j].uses > 0;
            if (!its.can_be_cut) continue;
            if (!its.is_held) its.weight = its.bytes ? its.bytes : facts[node.inputs[0]].weight;
            largest = std::max(largest, its.bytes + its.workspace);
            if (node.operation->cut != cuts::reshape) continue;
            note_factors(node.shape, graph.nodes[node.inputs[0]].shape);
            note_factors(graph.nodes[node.inputs[0]].shape, node.shape);
        }
    }

    // For each node, the largest weight that cutting it could help to avoid. That includes small
    // nodes on a way that leaves a large one and meets it again, such as each row's maximum.
    std::vector<int64_t> stakes(int64_t limit) const {
        std::vector<int64_t> found(facts.size());
        for (int i : order) {
            found[i] = std::max(found[i], facts[i].weight);
            if (facts[i].weight <= limit || facts[i].readers.size() < 2) continue;
            for (int j : before_meetings(i)) found[j] = std::max(found[j], facts[i].weight);
        }
        return found;
    }

    // Whether floats are compared with one that was picked from among them, as in the gradient of a
    // maximum. They must then be computed once: two pieces of one product can differ in their last
    // bits, and then no element would equal the maximum.
    bool is_compared_with_its_own(int i) const {
        auto compares = [&](int reader) { return graph.nodes[reader].compares; };
        auto picks = [&](int reader) {
            const Node &node = graph.nodes[reader];
            bool sorts = node.operation->on_cpu == rules::sort;
            return sorts || (node.rule() && cuts::reduces_in_any_order(node));
        };
        return std::string_view(graph.nodes[i].dtype).find("float") != std::string_view::npos &&
               std::ranges::any_of(facts[i].readers, compares) &&
               std::ranges::any_of(facts[i].readers, picks);
    }

    // At least `count` ranges. If a reshape makes this length of several axes, they follow those:
    // a range that ran from one row into the next would need all of both.
    std::vector<Range> ranges(int64_t length, int64_t count) const {
        auto known = factors.find(length);
        int64_t outer = 1, rows = length;
        for (int64_t factor : known == factors.end() ? Dims{length} : known->second) {
            if (outer * (rows = factor) >= std::min(count, length)) break;
            outer *= factor;
        }
        int64_t each = std::min(rows, divided_up(count, outer)), unit = length / outer / rows;
        std::vector<Range> found;
        for (int64_t i = 0; i < outer * each; i++) {
            found.push_back({i * rows / each * unit, (i + 1) * rows / each * unit});
        }
        return found;
    }

private:
    // Ways that meet again, as in a norm or a loss, do so within fewer nodes than this.
    static constexpr size_t MOST_VISITS = 96;

    std::map<int64_t, Dims> factors;

    void add(Replay &replay, int first) {
        size_t older = replay.buffers.size();
        replay.perform(first);
        int64_t allocates = 0, workspace = 0;
        for (const Buffer &buffer : std::span(replay.buffers).subspan(older)) {
            allocates += buffer.bytes;
            if (buffer.is_workspace) workspace += buffer.bytes;
        }
        auto is_empty = [&](int i) { return !graph.nodes[i].size; };
        for (int i : graph.outputs(first)) {
            const Node &node = graph.nodes[i];
            Facts &its = facts[i];
            its.place = order.size();
            order.push_back(i);
            its.allocates = allocates;
            its.workspace = workspace;
            if (replay.dispatches) its.bytes = replay.buffers[replay.values[i].buffer].bytes;
            its.can_be_cut = node.operation->cut && node.rule() && !node.inputs.empty() &&
                             node.size && std::ranges::none_of(node.inputs, is_empty);
            for (int input : node.inputs) facts[input].readers.push_back(i);
        }
    }

    void note_factors(const Dims &joined, const Dims &apart) {
        int64_t reached = 1, wanted = 1;
        auto next = apart.begin();
        for (int64_t length : joined) {
            bool starts_together = reached == wanted;
            Dims its;
            for (wanted *= length; reached < wanted; reached *= *next++) {
                if (*next > 1) its.push_back(*next);
            }
            bool ends_together = reached == wanted;
            if (starts_together && ends_together && its.size() > 1) factors.emplace(length, its);
        }
    }

    std::vector<int> before_meetings(int source) const {
        std::map<int, int> ways = {{facts[source].place, 0}};  // To each place.
        std::vector<int> passed;
        for (auto at = ways.begin(); at != ways.end() && passed.size() < MOST_VISITS; at++) {
            const Facts &its = facts[order[at->first]];
            if (!passed.empty() && std::next(at) == ways.end()) break;
            if (!its.can_be_cut || its.is_held) continue;
            passed.push_back(order[at->first]);
            for (int reader : its.readers) ways[facts[reader].place]++;
        }
        std::vector<int> found;
        for (auto i = passed.rbegin(); i != passed.rend(); i++) {
            auto is_meeting = [&](int reader) { return ways[facts[reader].place] > 1; };
            if (std::ranges::none_of(facts[*i].readers, is_meeting)) continue;
            found.push_back(*i);
            ways[facts[*i].place] = 2;  // So that what leads to it is found too.
        }
        return found;
    }
};
