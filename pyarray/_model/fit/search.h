// Searching orders and limits for a plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "stages.h"

using SharedPlan = std::shared_ptr<const Plan>;

// A plan leaves this part of its room unused if it can, so that it still serves when a little more
// is held, and when buffers from MLX's cache are a little too large.
constexpr int64_t SPARE_PART = 64;

// Where another stream can go on while one waits for a message, a stage's wait could never end.
inline bool can_be_planned(const Graph &graph) {
    if (graph.has_placeholder || graph.is_in_transformation) return false;
    std::set<int> streams;
    for (const Node &node : graph.nodes) {
        if (node.operation && node.communicates()) streams.insert(node.stream);
    }
    return streams.size() <= 1;
}

class Search {
public:
    explicit Search(const Graph &graph) : all(graph), orders(orders_to_try(all)) {}

    // Null if it finds none.
    std::shared_ptr<Plan> within(int64_t room) {
        int64_t limit = room - room / SPARE_PART;
        for (int tries = 0; tries <= RETRIES; tries++) {
            auto schedule = cheapest(limit);
            if (!schedule) {
                limit -= limit / RETRY_PART;
                continue;
            }
            auto plan = std::make_shared<Plan>(staged(all, *schedule, limit));
            if (plan->peak <= room) return plan;
            limit -= plan->peak - limit;  // By crumbs, or a donation that cannot happen.
        }
        return nullptr;
    }

    // Null if it finds none that is `below`.
    std::shared_ptr<Plan> lowest(int64_t below = NEVER) {
        std::optional<Schedule> best = cheapest(NEVER);
        if (!best) return nullptr;
        for (const Order &order : orders) {
            int64_t failed = 0;
            auto highest = [&] { return just_below(std::min(best->peak, below)); };
            for (int64_t limit = highest(); failed < limit;) {
                auto schedule = Recomputation(all, order, limit).schedule();
                if (!schedule) failed = limit;
                if (schedule) best = std::move(schedule);
                limit = std::min((failed + best->peak) / 2, highest());
            }
        }
        if (best->peak >= below) return nullptr;
        auto plan = std::make_shared<Plan>(staged(all, *best, best->peak));
        return plan->peak < below ? plan : nullptr;
    }

private:
    // Dropping is greedy, so it can fail at one limit and succeed at another this much lower.
    static constexpr int RETRIES = 3, RETRY_PART = 16;

    Jobs all;
    std::vector<Order> orders;

    static int64_t just_below(int64_t peak) { return peak - peak / SPARE_PART - 1; }

    std::optional<Schedule> cheapest(int64_t limit) const {
        std::optional<Schedule> best;
        for (const Order &order : orders) {
            auto found = Recomputation(all, order, limit).schedule();
            auto rank = [](const Schedule &each) { return std::pair(each.cost, each.peak); };
            if (found && (!best || rank(*found) < rank(*best))) best = std::move(found);
        }
        return best;
    }
};
