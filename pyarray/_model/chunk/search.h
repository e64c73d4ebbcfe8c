// Searching sizes of pieces for a plan. Each size gives another graph, which is planned as any is.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../fit/search.h"
#include "cutter.h"
#include "sums.h"

class SearchWithCuts {
public:
    // `uncut` is the lowest plan that cuts nothing.
    SearchWithCuts(const Graph &graph, SharedPlan uncut, size_t most_pieces)
        : graph(graph), survey(graph), sums(graph), uncut(std::move(uncut)),
          most_pieces(most_pieces) {}

    // The one with the largest pieces that fits, or else the lowest. It tries ever smaller pieces,
    // and gives up at the same size whatever the room.
    SharedPlan within(int64_t room) {
        SharedPlan lowest = uncut;
        int64_t least = finest_piece();
        int64_t inputs = survey.resident_bytes;
        for (const LeafBuffer &buffer : graph.buffers) inputs += buffer.bytes;
        int misses = 0;
        for (int64_t limit = survey.largest; limit > least && misses < MOST_MISSES;) {
            int64_t too_large = std::exchange(limit, std::max(least, limit / STEP));
            int64_t rise = lowest->peak - survey.resident_bytes;
            int64_t gain = std::max(rise / RISE_PART, inputs / INPUTS_PART);
            Attempt attempt(*this, limit);
            if (attempt.has_given_up()) break;
            SharedPlan plan = attempt.within(room);
            if (!plan) plan = attempt.lowest(lowest->peak - gain);
            if (plan && plan->peak <= room) return refined(plan, room, limit, too_large);
            misses = plan ? 0 : misses + 1;
            if (plan) lowest = plan;
        }
        return lowest;
    }

    // For the tests of the rules, which need pieces far smaller than any that is worth making.
    SharedPlan with_limit(int64_t limit) {
        SharedPlan plan = Attempt(*this, limit, HUGE_VAL).within(NEVER / 2);
        return plan ? plan : uncut;
    }

private:
    // Smaller pieces take more time to start than to compute, and more of them too long to plan.
    static constexpr int64_t LEAST_BYTES = 64 << 10, MOST_PARTS = 1024;
    // Each try has pieces this many times smaller. It is a miss unless it saves these parts of the
    // rise and of the graph's inputs. One can miss because a shared node is still whole.
    static constexpr int64_t STEP = 4, RISE_PART = 16, INPUTS_PART = 256;
    static constexpr int MOST_MISSES = 2, BISECTIONS = 3, MOST_ROUNDS = 4;
    // Plans whose arithmetic differs by less than this are taken to be as fast.
    static constexpr double AS_CHEAP = 1.03;

    const Graph &graph;
    const Survey survey;
    const SumOrders sums;
    SharedPlan uncut;
    size_t most_pieces;

    int64_t finest_piece() const { return std::max(LEAST_BYTES, survey.largest / MOST_PARTS); }

    class Attempt {
    public:
        Attempt(const SearchWithCuts &outer, int64_t limit, std::optional<double> most_cost = {})
            : uncut(*outer.uncut), finest_piece(outer.finest_piece()) {
            if (!cut_keeping_sums(outer, limit)) return;
            graph.communications = uncut.communications;
            graph.most_arithmetic = most_cost.value_or(uncut.most_cost);
            search.emplace(graph);
        }

        bool has_given_up() const { return !cuts; }

        SharedPlan within(int64_t room) {
            return search && room > 0 ? with_its_cuts(search->within(room)) : nullptr;
        }

        SharedPlan lowest(int64_t below) {
            return search ? with_its_cuts(search->lowest(below)) : nullptr;
        }

    private:
        const Plan &uncut;
        int64_t finest_piece;
        std::optional<Cuts> cuts;
        Graph graph;
        std::optional<Search> search;

        // Returns whether anything was cut. Each round leaves more nodes whole.
        bool cut_keeping_sums(const SearchWithCuts &outer, int64_t limit) {
            std::vector<int> whole;
            for (int round = 0; round < MOST_ROUNDS; round++) {
                graph = {};
                cuts = Cutter(outer.survey, limit, whole).cuts(outer.most_pieces);
                if (!cuts || cuts->pieces.empty()) return false;
                graph = with_cuts(outer.graph, *cuts);
                std::vector<int> more = outer.sums.to_leave_whole(graph);
                if (more.empty()) return true;
                whole.insert(whole.end(), more.begin(), more.end());
            }
            return false;
        }

        SharedPlan with_its_cuts(std::shared_ptr<Plan> plan) {
            if (!plan) return nullptr;
            plan->cuts = std::move(*cuts);
            plan->repeats = plan->cost > AS_CHEAP * plan->own_cost;
            plan->finest_piece = finest_piece;
            plan->own_cost = uncut.own_cost;
            plan->plain_peak = uncut.plain_peak;
            return plan;
        }
    };

    // Smaller pieces if that saves repeating work, and then the largest that are as cheap.
    SharedPlan refined(SharedPlan best, int64_t room, int64_t limit, int64_t too_large) {
        while (best->repeats && limit / STEP >= LEAST_BYTES) {
            SharedPlan plan = Attempt(*this, limit / STEP).within(room);
            if (!plan || AS_CHEAP * plan->cost > best->cost) break;
            best = plan;
            too_large = std::exchange(limit, limit / STEP);
        }
        double most_cost = AS_CHEAP * best->cost;
        for (int i = 0; i < BISECTIONS; i++) {
            int64_t between = std::sqrt(double(limit) * too_large);
            SharedPlan plan = Attempt(*this, between).within(room);
            bool is_good = plan && plan->cost <= most_cost;
            if (is_good) best = plan;
            (is_good ? limit : too_large) = between;
        }
        return best;
    }
};
