// A graph as the planner sees it: jobs that read and make blocks of memory. A view is no job, and
// rides on the block that it looks at. Every figure here is from a replay.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "../replay.h"

// A buffer this small, such as a scalar or a random key, is taken to be there whenever wanted.
constexpr int64_t CRUMB_BYTES = 256;

// No plan does more than this many times the graph's own arithmetic.
constexpr double MOST_WORK = 2;

struct Block {
    int64_t bytes = 0;
    int maker = -1;  // None if it was there before the evaluation.
    bool is_held = false, can_be_remade = false;
    std::vector<int> readers;
};

struct Job {
    int node;                       // The first of its siblings.
    std::vector<int> reads, makes;  // Blocks, each once, and no crumbs.
    std::vector<int> donors;        // Those that it would take over, as their last reader.
    std::vector<int> after;         // Jobs that must have run, the deepest last.
    int64_t made = 0, workspace = 0;
    double cost = 0;
    int depth = 0;
    bool is_repeatable = false, is_result = false;
};

// What is known of each node.
struct Role {
    int block = -1;
    int job = -1;     // The job that makes it, or else what it is a view of.
    int source = -1;  // The input whose block it shares.
    bool is_pending = false, is_view = false;
    bool is_held = false;  // By Python, or by a graph that is not being evaluated.
};

class Jobs {
public:
    const Graph &graph;
    std::vector<Job> jobs;  // In MLX's order.
    std::vector<Block> blocks;
    std::vector<Role> roles;
    std::vector<int> communications;  // Their nodes, in the order that every rank keeps.
    int64_t resident_bytes;
    double cost = 0, most_cost = 0;

    explicit Jobs(const Graph &graph) : graph(graph), roles(graph.nodes.size()) {
        Replay replay(graph, {.lag = Lag::none, .is_cautious = true, .donates = false});
        resident_bytes = replay.resident_bytes;
        add_blocks(replay);
        for (int root : graph.roots) replay.values[root].uses++;
        for (int i : replay.order_for(graph.roots)) add(replay, graph.first_sibling(i));
        note_what_is_held(replay);
        if (!graph.communications.empty()) communications = graph.communications;
        keep_communications_in_order();
        measure_depths();
        most_cost = cost + graph.spare_arithmetic.value_or((MOST_WORK - 1) * cost);
        most_cost = graph.most_arithmetic.value_or(most_cost);
    }

    bool is_temporary(int b) const { return blocks[b].maker >= 0 && !blocks[b].is_held; }

private:
    std::vector<int> passed_on;  // The blocks that a job passes on, such as `Depends`.

    void add_blocks(const Replay &replay) {
        for (size_t b = blocks.size(); b < replay.buffers.size(); b++) {
            blocks.emplace_back().bytes = replay.buffers[b].bytes;
        }
    }

    void add(Replay &replay, int first) {
        const Node &node = graph.nodes[first];
        size_t older = blocks.size();
        replay.perform(first);
        add_blocks(replay);
        if (node.communicates()) communications.push_back(first);
        bool is_view = node.inputs.size() == 1 && blocks.size() == older && !node.communicates();
        for (int i : graph.outputs(first)) {
            const Value &value = replay.values[i];
            int source = value.source ? value.source - replay.values.data() : -1;
            int job = is_view ? roles[source].job : int(jobs.size());
            roles[i] = {value.buffer, job, source, true, is_view};
        }
        if (!is_view) add_job(replay, first, older);
    }

    void add_job(const Replay &replay, int first, size_t first_block) {
        const Node &node = graph.nodes[first];
        int index = jobs.size();
        Job &job = jobs.emplace_back();
        job.node = first;
        cost += job.cost = replay.arithmetic();
        Repeats repeats = node.operation->traits.repeats;
        bool is_same = repeats == Repeats::always || (repeats == Repeats::on_cpu && !node.on_gpu);
        job.is_repeatable = is_same && node.rule();
        for (int input : node.inputs) {
            if (roles[input].job >= 0) job.after.push_back(roles[input].job);
            Block &block = blocks[replay.values[input].buffer];
            if (block.bytes <= CRUMB_BYTES) continue;
            if (!block.readers.empty() && block.readers.back() == index) continue;
            block.readers.push_back(index);
            job.reads.push_back(replay.values[input].buffer);
        }
        for (const Value *offered : replay.offered) {
            auto shares = [&](const Value *input) { return input->buffer == offered->buffer; };
            bool is_alone = std::count_if(replay.inputs.begin(), replay.inputs.end(), shares) == 1;
            if (is_alone && node.outputs.empty()) job.donors.push_back(offered->buffer);
        }
        for (const Value *output : replay.outputs) {
            if (!output->source) continue;
            job.is_repeatable = false;
            passed_on.push_back(output->buffer);
            // Otherwise a reader of a copy can go round the job.
            if (!output->is_its_source) blocks[output->buffer].can_be_remade = false;
        }
        for (size_t b = first_block; b < blocks.size(); b++) {
            if (replay.buffers[b].is_workspace) {
                job.workspace += blocks[b].bytes;
            } else if (blocks[b].bytes > CRUMB_BYTES) {
                blocks[b].maker = index;
                blocks[b].can_be_remade = job.is_repeatable;
                job.makes.push_back(b);
                job.made += blocks[b].bytes;
            }
        }
    }

    void note_what_is_held(const Replay &replay) {
        for (size_t b = 0; b < blocks.size(); b++) {
            blocks[b].is_held = replay.buffers[b].uses > 0;
            blocks[b].can_be_remade &= !blocks[b].is_held;
        }
        for (size_t i = 0; i < roles.size(); i++) {
            roles[i].block = replay.values[i].buffer;
            roles[i].is_held = replay.values[i].uses > 0;
        }
        for (int root : graph.roots) {
            if (roles[root].job >= 0) jobs[roles[root].job].is_result = true;
        }
    }

    // Going round a `Depends` could cut a `Send` off from the results.
    void keep_communications_in_order() {
        if (communications.empty()) return;
        for (int block : passed_on) blocks[block].can_be_remade = false;
        for (size_t i = 1; i < communications.size(); i++) {
            jobs[roles[communications[i]].job].after.push_back(roles[communications[i - 1]].job);
        }
    }

    // A job is deeper than all that it comes after.
    void measure_depths() {
        for (size_t first = 0; first < jobs.size(); first++) {
            for (std::vector<int> stack = {int(first)}; !stack.empty();) {
                Job &job = jobs[stack.back()];
                size_t height = stack.size();
                for (int earlier : job.after) {
                    if (!job.depth && !jobs[earlier].depth) stack.push_back(earlier);
                }
                if (stack.size() > height) continue;
                stack.pop_back();
                std::sort(job.after.begin(), job.after.end(), [&](int a, int b) {
                    return std::pair(jobs[a].depth, a) < std::pair(jobs[b].depth, b);
                });
                job.depth = 1 + (job.after.empty() ? 0 : jobs[job.after.back()].depth);
            }
        }
    }
};
