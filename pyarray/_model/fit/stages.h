// Cutting steps into stages. MLX runs a stage in its own order and at its own pace, so a stage is
// the longest run that fits even if nothing in it is freed. It ends in a wait.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "../pieces.h"
#include "prefetch.h"

// macOS ends the process if its GPU waits for some seconds, as it does while rows are read.
constexpr int64_t MOST_ROW_BYTES_IN_A_STAGE = 512 << 20;

struct Stage {
    std::vector<int> ends;  // What nothing else in it reads. A handle on more would stop donation.
    int64_t level;          // The rise at its start.
    int64_t ahead = 0;      // The most that it or a later stage adds to that.
    std::vector<int> reads = {};  // Those of earlier stages that it is the first to use.
};

struct Plan : Steps {
    Cuts cuts;  // The steps are those of the graph with these.
    std::vector<Stage> stages;
    std::vector<int> communications;
    int64_t peak = 0, padded_peak = 0;  // As in `Replay`.
    int64_t plain_peak = 0;             // With no plan.
    double cost = 0, own_cost = 0, most_cost = 0;
    int64_t finest_piece = 0;           // If it has cuts: the size at which their search ends.
    bool repeats = false;  // Much of the work of a graph that was cut.
};

inline void find_ends(const Graph &graph, std::span<const Step> steps, std::vector<int> &read_in,
                      Plan &plan) {
    int stage = plan.stages.size();
    for (const Step &step : steps) {
        for (int input : step.inputs) read_in[graph.first_sibling(input)] = stage;
    }
    for (const Step &step : steps) {
        if (read_in[step.node] != stage) plan.stages.back().ends.push_back(step.node);
    }
}

// A step that is over the limit by itself gets a stage of its own. A communication ends its stage,
// since MLX could put two in either order. A read is never in the same stage as its use.
inline Plan staged(const Jobs &all, const Schedule &schedule, int64_t limit) {
    Plan plan;
    static_cast<Steps &>(plan) = StepWriter(all, schedule).steps();
    plan.communications = all.communications;
    plan.own_cost = all.cost;
    plan.most_cost = all.most_cost;
    const Graph graph = rewired(all.graph, plan);
    prefetch(graph, plan.steps, limit);
    Replay replay(graph, {.lag = Lag::until_wait, .is_cautious = true});
    for (int root : graph.roots) replay.values[root].uses++;
    std::vector<int> read_in(graph.nodes.size());
    std::vector<size_t> begun_in(graph.nodes.size());  // For each read that has not been used.
    auto has_just_begun = [&](int input) { return begun_in[input] == plan.stages.size(); };
    for (auto step = plan.steps.cbegin(), end = plan.steps.cend(); step != end;) {
        auto first = step;
        plan.stages.push_back({{}, replay.peak = replay.level});
        int64_t row_bytes = 0;
        for (bool communicated = false; step != end && !communicated; step++) {
            if (step != first && step->need && replay.level + step->need > limit) break;
            if (std::ranges::any_of(step->inputs, has_just_begun)) break;
            Reads reads = graph.nodes[step->node].operation->traits.reads;
            if (reads == Reads::rows) row_bytes += step->need;
            if (step != first && row_bytes > MOST_ROW_BYTES_IN_A_STAGE) break;
            if (reads == Reads::whole) begun_in[step->node] = plan.stages.size();
            for (int input : step->inputs) {
                if (std::exchange(begun_in[input], 0)) plan.stages.back().reads.push_back(input);
            }
            replay.perform(step->node);
            plan.cost += step->cost;
            communicated = replay.node->communicates();
        }
        replay.wait();
        plan.stages.back().ahead = replay.peak;
        find_ends(graph, {first, step}, read_in, plan);
    }
    plan.peak = replay.resident_bytes;
    for (auto stage = plan.stages.rbegin(); stage != plan.stages.rend(); stage++) {
        plan.peak = std::max(plan.peak, stage->ahead);
        stage->ahead = plan.peak - stage->level;
    }
    plan.padded_peak = replay.padded_peak;
    return plan;
}

// The graph whose replay follows the plan.
inline Graph as_planned(const Graph &graph, const Plan &plan) {
    Graph result = rewired(with_cuts(graph, plan.cuts), plan);
    for (const Stage &stage : plan.stages) {
        for (int i : result.stages.emplace_back(stage.ends)) result.nodes[i].uses++;
    }
    return result;
}
