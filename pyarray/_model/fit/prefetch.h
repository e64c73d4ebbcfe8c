// Moving the reads of weights ahead of their use, as far as memory allows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "steps.h"

inline bool is_read(const Node &node) {
    return node.operation && node.operation->traits.reads == Reads::whole;
}

// The steps with each read just before its first use.
inline std::vector<Step> with_late_reads(const Graph &graph, std::vector<Step> steps) {
    std::vector<Step> late;
    std::vector<Step *> waiting(graph.nodes.size());
    for (Step &step : steps) {
        if (is_read(graph.nodes[step.node])) {
            waiting[step.node] = &step;
            continue;
        }
        for (int input : step.inputs) {
            if (Step *read = std::exchange(waiting[input], nullptr)) late.push_back(*read);
        }
        late.push_back(std::move(step));
    }
    return late;
}

// `graph` is as the steps leave it. The reads stay in the order of their use.
inline void prefetch(const Graph &graph, std::vector<Step> &steps, int64_t limit) {
    if (!graph.has_reads) return;
    steps = with_late_reads(graph, std::move(steps));
    Replay replay(graph, {.lag = Lag::none, .is_cautious = true});
    for (int root : graph.roots) replay.values[root].uses++;
    std::vector<int64_t> highs;
    size_t earliest = 0;
    for (size_t i = 0; i < steps.size(); i++) {
        replay.perform(steps[i].node);
        highs.push_back(replay.last_high);
        if (!is_read(graph.nodes[steps[i].node])) continue;
        size_t place = i;
        for (; place > earliest && highs[place - 1] + steps[place].need < limit; place--) {
            highs[place] = highs[place - 1] + steps[place].need;
            std::swap(steps[place], steps[place - 1]);
        }
        earliest = place + 1;
    }
}
