// Choosing what to compute twice, in one pass over an order.
//
// When memory is short, an idle block is dropped, and its maker is then *owed*: it runs again just
// before the block's next use. An owed job *claims* what it reads, which stays or is owed in turn.
// So a block that is wanted and absent always has an owed maker.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "order.h"

struct Schedule {
    std::vector<int> jobs;  // One that comes again is computed again.
    int64_t peak = 0;       // If each job is waited for.
    double cost = 0;
};

class Recomputation {
public:
    Recomputation(const Jobs &all, const Order &order, int64_t limit)
        : all(all), order(order), limit(limit), level(all.resident_bytes), owed(all.jobs.size()),
          seen(all.jobs.size()), states(all.blocks.size()) {
        for (size_t b = 0; b < states.size(); b++) {
            states[b].uses_left = order.uses[b].size();
            states[b].is_present = all.blocks[b].maker < 0;
        }
        found.peak = level;
        found.cost = all.cost;
    }

    // Nothing if the limit cannot be kept.
    std::optional<Schedule> schedule() {
        for (int j : order.jobs) {
            if (!run_with_what_is_missing(j) || found.cost > all.most_cost) return {};
            now++;
        }
        return std::move(found);
    }

private:
    struct State {
        int uses_left = 0, claims = 0;
        int locks = 0;  // From jobs that are about to run.
        int offer = 0;  // The number of its latest `Offer`. Older ones are void.
        bool is_present = false, was_read = false;
    };

    struct Offer {
        double worth;
        int block, number;

        bool operator<(const Offer &other) const { return worth < other.worth; }
    };

    // The owed jobs that dropping a block would join into one stretch, and when that is needed.
    struct Stretch {
        double added_cost = 0, cost = 0;
        int64_t bytes = 0;
        int due;
    };

    // Looking no further keeps the pass linear.
    static constexpr int MOST_VISITS = 2048;
    // An offer that has lost less than this since it was made need not queue again.
    static constexpr double STILL_BEST = 0.9;

    const Jobs &all;
    const Order &order;
    int64_t limit, level;
    int now = 0, search = 0;
    Schedule found;
    std::vector<bool> owed;
    std::vector<int> seen, trail;  // The latest search that came to each job, and what it has left.
    std::vector<State> states;
    std::priority_queue<Offer> offers;
    std::vector<std::pair<int, bool>> errands;  // A block to remake, and whether that has begun.

    bool is_wanted(int b) const {
        return states[b].uses_left || states[b].claims || all.blocks[b].is_held;
    }

    int next_use(int b) const {
        return states[b].uses_left ? order.uses[b][states[b].uses_left - 1] : order.jobs.size();
    }

    // Running.

    bool run_with_what_is_missing(int j) {
        for (begin(j); !errands.empty();) {
            auto [b, has_begun] = errands.back();
            if (!has_begun && !states[b].is_present) {
                errands.back().second = true;
                begin(all.blocks[b].maker);
                continue;
            }
            errands.pop_back();
            if (has_begun && !run(all.blocks[b].maker)) return false;
        }
        return run(j);
    }

    // The block that was made last is remade first: the others are then not held all that while.
    void begin(int j) {
        size_t older = errands.size();
        for (int b : all.jobs[j].reads) {
            states[b].locks++;
            if (!states[b].is_present) errands.emplace_back(b, false);
        }
        auto made_at = [&](auto errand) { return order.place[all.blocks[errand.first].maker]; };
        std::sort(errands.begin() + older, errands.end(),
                  [&](auto a, auto b) { return made_at(a) < made_at(b); });
    }

    bool run(int j) {
        const Job &job = all.jobs[j];
        bool is_repeat = owed[j];
        owed[j] = false;
        for (int b : job.reads) (is_repeat ? states[b].claims : states[b].uses_left)--;
        for (int b : job.makes) {
            if (is_repeat && !all.blocks[b].can_be_remade) continue;
            if (states[b].is_present) remove(b);  // A sibling of the one that is wanted.
            states[b].is_present = true;          // So that nothing comes to owe this job now.
            states[b].offer++;
        }
        while (level + need(job) > limit) {
            if (!drop_one()) return false;
        }
        found.peak = std::max(found.peak, level + need(job));
        found.jobs.push_back(j);
        for (int b : job.reads) {
            states[b].locks--;
            states[b].was_read = true;
            keep_or_free(b);
        }
        for (int b : job.makes) {
            if (is_repeat && !all.blocks[b].can_be_remade) continue;
            level += all.blocks[b].bytes;
            states[b].was_read = false;
            keep_or_free(b);
        }
        return true;
    }

    int64_t need(const Job &job) const {
        bool takes_over = std::any_of(job.donors.begin(), job.donors.end(),
                                      [&](int b) { return !is_wanted(b); });
        return job.workspace + (takes_over ? 0 : job.made);
    }

    void remove(int b) {
        states[b].is_present = false;
        level -= all.blocks[b].bytes;
    }

    void keep_or_free(int b) {
        if (!is_wanted(b)) return remove(b);
        if (!all.blocks[b].can_be_remade || limit == NEVER) return;
        Stretch alone = {.added_cost = own_cost(b), .due = next_use(b)};
        offers.push({worth(b, alone), b, ++states[b].offer});
    }

    // Dropping.

    // A job whose result was never read is moved, and not repeated.
    double own_cost(int b) const {
        const Job &maker = all.jobs[all.blocks[b].maker];
        bool is_moved = !states[b].was_read && all.graph.nodes[maker.node].outputs.empty();
        return is_moved || owed[all.blocks[b].maker] ? 0 : maker.cost;
    }

    // Bytes for arithmetic. A stretch comes back all at once, and as it nears the limit it will
    // have to be dropped and paid for again. That keeps a state every so often along a chain.
    // Idle time counts for little, or else a dear block would go for being early.
    double worth(int b, const Stretch &stretch) const {
        double share = std::min(1.0, double(stretch.bytes) / std::max<int64_t>(1, limit));
        double cost = DISPATCH_COST + stretch.added_cost + share * share * stretch.cost;
        return all.blocks[b].bytes * std::sqrt(std::sqrt(stretch.due - now)) / cost;
    }

    bool drop_one() {
        while (!offers.empty()) {
            Offer offer = offers.top();
            offers.pop();
            const State &state = states[offer.block];
            if (offer.number != state.offer || !state.is_present || state.locks) continue;
            Stretch stretch = {.added_cost = own_cost(offer.block), .due = next_use(offer.block)};
            if (!look_back(offer.block, stretch)) continue;
            look_ahead(offer.block, stretch);
            offer.worth = worth(offer.block, stretch);
            if (offers.empty() || offer.worth >= STILL_BEST * offers.top().worth) {
                drop(offer.block);
                return true;
            }
            offers.push(offer);
        }
        return false;
    }

    void visit(int j) {
        if (std::exchange(seen[j], search) != search) trail.push_back(j);
    }

    int next_visit() {
        int j = trail.back();
        trail.pop_back();
        return j;
    }

    // Adds the jobs that would have to run before the block is back. False if one cannot.
    bool look_back(int block, Stretch &stretch) {
        search++;
        trail.clear();
        int first = all.blocks[block].maker;
        visit(first);
        for (int visits = 0; !trail.empty(); visits++) {
            int j = next_visit();
            if (visits >= MOST_VISITS) {
                if (!owed[j]) return false;
                continue;
            }
            const Job &job = all.jobs[j];
            stretch.cost += job.cost;
            if (!owed[j] && j != first) stretch.added_cost += job.cost;
            for (int b : job.reads) {
                if (states[b].is_present) continue;
                if (!all.blocks[b].can_be_remade) return false;
                int maker = all.blocks[b].maker;
                bool is_new = seen[maker] != search;
                if (is_new && states[b].uses_left) stretch.bytes += all.blocks[b].bytes;
                visit(maker);
            }
        }
        return true;
    }

    // Adds the owed jobs that need the block.
    void look_ahead(int block, Stretch &stretch) {
        int visits = 0;
        auto follow = [&](int b) {
            if (!states[b].claims) return;
            for (int reader : all.blocks[b].readers) {
                if (visits++ >= MOST_VISITS) break;
                if (owed[reader]) visit(reader);
            }
        };
        for (follow(block); !trail.empty();) {
            const Job &job = all.jobs[next_visit()];
            stretch.cost += job.cost;
            for (int b : job.makes) {
                if (states[b].is_present) continue;
                if (states[b].uses_left) stretch.bytes += all.blocks[b].bytes;
                stretch.due = std::min(stretch.due, next_use(b));
                follow(b);
            }
        }
    }

    void drop(int block) {
        found.cost += own_cost(block);
        remove(block);
        int first = all.blocks[block].maker;
        for (trail = {first}; !trail.empty();) {
            int j = next_visit();
            if (owed[j]) continue;
            owed[j] = true;
            if (j != first) found.cost += all.jobs[j].cost;
            for (int b : all.jobs[j].reads) {
                states[b].claims++;
                if (!states[b].is_present) trail.push_back(all.blocks[b].maker);
            }
        }
    }
};
