// Orders in which the jobs could run.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#include "jobs.h"

struct Order {
    std::vector<int> jobs, place;        // The jobs in order, and each job's place among them.
    std::vector<std::vector<int>> uses;  // For each block, its readers' places, the earliest last.

    Order(const Jobs &all, std::vector<int> sequence)
        : jobs(std::move(sequence)), place(jobs.size()), uses(all.blocks.size()) {
        for (int at = jobs.size(); at--;) {
            place[jobs[at]] = at;
            for (int block : all.jobs[jobs[at]].reads) uses[block].push_back(at);
        }
    }
};

// Runs each target after what it needs, deepest first, so that nothing is made long before its use.
// Whatever frees as much as it makes runs as soon as it can.
class Puller {
public:
    std::vector<int> sequence;

    explicit Puller(const Jobs &all) : all(all), followers(all.jobs.size()), done(all.jobs.size()) {
        for (size_t j = 0; j < all.jobs.size(); j++) {
            waiting_for.push_back(all.jobs[j].after.size());
            for (int earlier : all.jobs[j].after) followers[earlier].push_back(j);
        }
        for (const Block &block : all.blocks) unread.push_back(block.readers.size());
    }

    void pull(int target) {
        for (std::vector<int> stack = {target}; !stack.empty();) {
            int j = stack.back();
            if (done[j]) {
                stack.pop_back();
            } else if (waiting_for[j]) {
                stack.insert(stack.end(), all.jobs[j].after.begin(), all.jobs[j].after.end());
            } else {
                run(j);
            }
        }
    }

private:
    const Jobs &all;
    std::vector<std::vector<int>> followers;
    std::vector<bool> done;
    std::vector<int> waiting_for, unread;
    std::deque<int> nearby;  // In turn, or else one long run of them would keep the others waiting.

    bool frees_memory(int j) const {
        if (done[j] || waiting_for[j]) return false;
        int64_t freed = 0;
        for (int block : all.jobs[j].reads) {
            if (unread[block] == 1 && !all.blocks[block].is_held) freed += all.blocks[block].bytes;
        }
        return freed && freed >= all.jobs[j].made;
    }

    void run(int first) {
        for (finish(first); !nearby.empty();) {
            int j = nearby.front();
            nearby.pop_front();
            if (frees_memory(j)) finish(j);
        }
    }

    void finish(int j) {
        done[j] = true;
        sequence.push_back(j);
        for (int follower : followers[j]) {
            if (!--waiting_for[follower]) nearby.push_back(follower);
        }
        for (int block : all.jobs[j].reads) {
            const std::vector<int> &readers = all.blocks[block].readers;
            if (--unread[block] == 1) nearby.insert(nearby.end(), readers.begin(), readers.end());
        }
    }
};

namespace orders {

inline std::vector<int> as_mlx(const Jobs &all) {
    std::vector<int> sequence(all.jobs.size());
    std::iota(sequence.begin(), sequence.end(), 0);
    return sequence;
}

inline std::vector<int> by_depth(const Jobs &all) {
    std::vector<int> sequence = as_mlx(all);
    std::stable_sort(sequence.begin(), sequence.end(),
                     [&](int a, int b) { return all.jobs[a].depth < all.jobs[b].depth; });
    return sequence;
}

// Each parameter is updated as soon as its gradient can be had.
inline std::vector<int> shallow_results_first(const Jobs &all) {
    Puller puller(all);
    for (int j : by_depth(all)) {
        if (all.jobs[j].is_result) puller.pull(j);
    }
    return std::move(puller.sequence);
}

// Whether a job makes less of what it reads: a reduction, or a sum that collects parts.
inline bool condenses(const Jobs &all, const Job &job) {
    int64_t largest = 0, consumed = 0;
    for (int b : job.reads) {
        if (!all.is_temporary(b)) continue;
        largest = std::max(largest, all.blocks[b].bytes);
        if (all.blocks[b].readers.size() == 1) consumed += all.blocks[b].bytes;
    }
    return std::max(largest / 2, consumed) > job.made;
}

// For results that all come at the end, as with clipped gradients or shared weights. What condenses
// runs as soon as the longest path has got far enough. What needs nothing of that path waits.
inline std::vector<int> along_longest_path(const Jobs &all) {
    std::vector<int> jobs = by_depth(all), reached(jobs.size());
    for (int j = jobs.back();; j = all.jobs[j].after.back()) {
        reached[j] = all.jobs[j].depth;
        if (all.jobs[j].after.empty()) break;
    }
    std::vector<int> targets;
    for (int j : jobs) {
        const Job &job = all.jobs[j];
        for (int earlier : job.after) reached[j] = std::max(reached[j], reached[earlier]);
        if (job.is_result || (reached[j] && condenses(all, job))) targets.push_back(j);
    }
    std::stable_sort(targets.begin(), targets.end(),
                     [&](int a, int b) { return reached[a] < reached[b]; });
    Puller puller(all);
    for (int j : targets) puller.pull(j);
    return std::move(puller.sequence);
}

}  // namespace orders

inline std::vector<Order> orders_to_try(const Jobs &all) {
    std::vector<Order> found;
    found.emplace_back(all, orders::shallow_results_first(all));
    if (all.jobs.empty()) return found;
    found.emplace_back(all, orders::along_longest_path(all));
    if (all.graph.communications.empty()) found.emplace_back(all, orders::as_mlx(all));
    return found;
}
