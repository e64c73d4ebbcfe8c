// Turning a schedule of jobs into the operations of a graph: copies for what is computed again, and
// each view just before its first reader.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "recompute.h"

// An operation, and what it is to read. Nodes past the graph's own are copies.
struct Step {
    int node;  // The first of its siblings. Those of a copy follow it.
    std::vector<int> inputs;
    int64_t need = 0;  // The most that it allocates.
    double cost = 0;
};

struct Steps {
    std::vector<Step> steps;
    std::vector<int> originals;  // Of each copy.
    std::vector<int> left_out;   // The graph's own nodes that are no longer needed.
};

class StepWriter {
public:
    StepWriter(const Jobs &all, const Schedule &schedule)
        : all(all), graph(all.graph), is_written(graph.nodes.size()), editions(all.blocks.size()) {
        for (size_t i = 0; i < graph.nodes.size(); i++) {
            latest.push_back({int(i), all.roles[i].is_pending ? -1 : 0});
        }
        for (int j : schedule.jobs) write_job(all.jobs[j]);
        for (size_t i = 0; i < graph.nodes.size(); i++) {
            if (all.roles[i].is_held && all.roles[i].is_view) current(i);
        }
    }

    // Without the steps that nothing reads: those were moved.
    Steps steps() {
        std::vector<bool> is_needed(graph.nodes.size() + found.originals.size());
        for (size_t i = 0; i < graph.nodes.size(); i++) is_needed[i] = all.roles[i].is_held;
        std::vector<Step> kept;
        for (auto step = found.steps.rbegin(); step != found.steps.rend(); step++) {
            auto outputs = nodes_of(*step);
            if (std::none_of(outputs.begin(), outputs.end(), [&](int i) { return is_needed[i]; }) &&
                !graph.nodes[original(step->node)].communicates()) {
                continue;
            }
            for (int output : outputs) is_needed[output] = true;
            for (int input : step->inputs) is_needed[input] = true;
            kept.push_back(std::move(*step));
        }
        std::reverse(kept.begin(), kept.end());
        found.steps = std::move(kept);
        for (size_t i = 0; i < graph.nodes.size(); i++) {
            if (all.roles[i].is_pending && !is_needed[i]) found.left_out.push_back(i);
        }
        return std::move(found);
    }

private:
    // The node that now has a value, and on which edition of its block.
    struct Latest {
        int node, edition;
    };

    const Jobs &all;
    const Graph &graph;
    Steps found;
    std::vector<bool> is_written;
    std::vector<int> editions;  // How often each block has been remade.
    std::vector<Latest> latest;
    std::vector<int> chain, nodes;

    int original(int i) const {
        return size_t(i) < graph.nodes.size() ? i : found.originals[i - graph.nodes.size()];
    }

    std::span<const int> nodes_of(const Step &step) {
        if (size_t(step.node) < graph.nodes.size()) return graph.outputs(step.node);
        nodes.resize(std::max<size_t>(1, graph.nodes[original(step.node)].outputs.size()));
        std::iota(nodes.begin(), nodes.end(), step.node);
        return nodes;
    }

    void write_job(const Job &job) {
        std::vector<int> inputs;
        inputs.reserve(graph.nodes[job.node].inputs.size());
        for (int input : graph.nodes[job.node].inputs) inputs.push_back(current(input));
        for (int b : job.makes) editions[b] += is_written[job.node] && all.blocks[b].can_be_remade;
        Step &step = write(job.node, std::move(inputs));
        step.need = job.made + job.workspace;
        step.cost = job.cost;
    }

    // The operation itself the first time, and after that a copy.
    Step &write(int first, std::vector<int> inputs) {
        bool is_copy = is_written[first];
        is_written[first] = true;
        int node = is_copy ? graph.nodes.size() + found.originals.size() : first, next = node;
        for (int i : graph.outputs(first)) {
            if (is_copy) found.originals.push_back(i);
            int made = is_copy ? next++ : i, edition = editions[all.roles[i].block];
            if (latest[i].edition != edition) latest[i] = {made, edition};
        }
        return found.steps.emplace_back(Step{node, std::move(inputs)});
    }

    // The node that has this one's value, on the latest edition of its block.
    int current(int wanted) {
        int edition = editions[all.roles[wanted].block];
        for (int i = wanted; latest[i].edition != edition; i = all.roles[i].source) {
            chain.push_back(i);
        }
        for (; !chain.empty(); chain.pop_back()) {
            const Role &role = all.roles[chain.back()];
            if (role.is_view) {
                write(graph.first_sibling(chain.back()), {latest[role.source].node});
            } else {
                latest[chain.back()] = latest[role.source];
            }
        }
        return latest[wanted].node;
    }
};

// The graph as these steps would leave it. What they leave out is still there, unread.
inline Graph rewired(const Graph &graph, const Steps &steps) {
    Graph result = graph.copy_with_room_for(steps.originals.size());
    std::vector<Node> &nodes = result.nodes;
    for (int original : steps.originals) {
        int index = nodes.size();
        Node &copy = nodes.emplace_back(graph.nodes[original]);
        if (copy.original < 0) copy.original = original;
        copy.uses = 0;
        copy.inputs.clear();
        auto place = std::find(copy.outputs.begin(), copy.outputs.end(), original);
        std::iota(copy.outputs.begin(), copy.outputs.end(), index - (place - copy.outputs.begin()));
    }
    for (const Step &step : steps.steps) {
        for (int i : result.outputs(step.node)) {
            for (int input : nodes[i].inputs) nodes[input].uses--;
            nodes[i].inputs = step.inputs;
            for (int input : nodes[i].inputs) nodes[input].uses++;
        }
    }
    for (int i : steps.left_out) {
        for (int input : nodes[i].inputs) nodes[input].uses--;
    }
    return result;
}
