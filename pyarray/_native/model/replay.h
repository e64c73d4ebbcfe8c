// MLX's evaluation with the arithmetic left out: which buffers it allocates, reuses and frees.
#pragma once

#include <deque>
#include <limits>
#include <map>
#include <utility>

#include "graph.h"

constexpr int64_t NEVER = std::numeric_limits<int64_t>::max();

// MLX hands out work in tasks, and allocates for up to this many before it waits for one.
constexpr size_t TASKS_AHEAD = 10;
// An input's buffer is reused for an output that is at most this much smaller.
constexpr int64_t DONATION_SLACK = 16384;

struct Backend {
    int64_t dispatches_in_task, elements_in_task, page;
    int dispatches_to_release;  // The CPU lets go of an operation's buffers in one more.
};

constexpr Backend CPU = {10, NEVER, 1, 1};
// A task is a command buffer. Its limits are those of most Macs: the largest chips have 50.
constexpr Backend METAL = {41, int64_t{41} << 20, 16384, 0};

struct Pace {
    int64_t headroom;  // Past this rise MLX is over its memory limit, and waits for every task.
    bool stepwise;     // Wait after each operation instead.
    bool all_on_metal;
    size_t width;
};

struct Buffer {
    int64_t bytes;
    long uses;
    int node;  // Whose output or working space it first was.
    bool is_workspace = false;
    int64_t first_step = 0, last_step = 0;
    int64_t freed = NEVER;  // How many buffers there had been by then.
};

struct Value {
    const Node *node;
    long uses;
    int buffer;
    Layout layout;

    const Node *operator->() const { return node; }
};

inline Layout dense(const Dims &shape) {
    Layout layout = {Dims(shape.size()), 1, true, true, true};
    for (size_t i = shape.size(); i--;) {
        layout.strides[i] = layout.data_size;
        layout.data_size *= shape[i];
    }
    layout.column = layout.data_size <= 1 ||
                    layout.data_size == *std::max_element(shape.begin(), shape.end());
    return layout;
}

struct Replay {
    const Graph &graph;
    Pace pace;
    std::vector<Value> values;
    std::vector<Buffer> buffers;
    std::vector<int> order;
    std::map<std::string, int64_t> unknown;
    int64_t level = 0, peak = 0, resident_bytes = 0;  // Above the memory active at the start.
    int64_t first_temporary = 0, buffers_at_peak = 0;

    // The operation that a rule is called for.
    const Node *node = nullptr;
    std::vector<Value *> inputs, outputs;
    int dispatches = 0;

    Replay(const Graph &graph, Pace pace) : graph(graph), pace(pace) {
        for (const LeafBuffer &leaf : graph.buffers) {
            buffers.push_back({leaf.bytes, leaf.uses, leaf.node});
        }
        values.reserve(graph.nodes.size());
        for (const Node &each : graph.nodes) {
            values.push_back({&each, each.uses, each.buffer, each.layout});
            done.push_back(!each.operation);
        }
        make_resident();
        evaluate(graph.roots);
    }

    bool is_alive_at_peak(int64_t buffer) const {
        return buffer < buffers_at_peak && buffers[buffer].freed >= buffers_at_peak;
    }

    // What rules are made of.

    Value &in(size_t i = 0) { return *inputs.at(i); }
    Value &out(size_t i = 0) { return *outputs.at(i); }
    const Dims &settings() const { return node->settings.value(); }

    void allocate(Value &output) { allocate(output, dense(output->shape)); }

    void allocate(Value &output, Layout layout) {
        output.layout = std::move(layout);
        output.buffer = new_buffer(output.layout.data_size * output->itemsize, output.node);
    }

    void share(Value &output, const Value &input, Layout layout) {
        output.layout = std::move(layout);
        buffers[output.buffer = input.buffer].uses++;
    }

    bool is_only_use(const Value &input) const {
        return input.uses == 1 && buffers[input.buffer].uses == 1;
    }

    bool fits(const Value &input, const Value &output) const {
        return buffers[input.buffer].bytes <= output->nbytes() + DONATION_SLACK;
    }

    bool can_donate(const Value &input, const Value &output) const {
        return is_only_use(input) && input->itemsize == output->itemsize && fits(input, output);
    }

    // Memory that lasts until the operation has run.
    void workspace(int64_t bytes) {
        int buffer = new_buffer(bytes, node);
        buffers[buffer].is_workspace = true;
        open_task.buffers.push_back(buffer);
        dispatches++;
    }

private:
    struct Task {
        int64_t dispatches = 0, elements = 0;
        std::vector<int> buffers;  // Held until it has run.
    };

    std::vector<bool> done;
    const Backend *backend = &CPU;
    Task open_task;
    std::deque<Task> tasks;
    int64_t step = 0;

    void make_resident() {
        bool stepwise = std::exchange(pace.stepwise, true);
        evaluate(graph.resident);
        pace.stepwise = stepwise;
        std::vector<bool> counted(buffers.size());
        for (int i : graph.resident) {
            size_t buffer = values[i].buffer;
            if (buffer < graph.buffers.size() || counted[buffer]) continue;
            counted[buffer] = true;
            resident_bytes += buffers[buffer].bytes;
        }
        level = peak = resident_bytes;
        first_temporary = buffers_at_peak = buffers.size();
        unknown.clear();
    }

    void evaluate(const std::vector<int> &roots) {
        for (int root : roots) values[root].uses++;
        order = evaluation_order(graph, roots, done, pace.width);
        for (int i : order) {
            node = &graph.nodes[i];
            inputs.clear();
            outputs.clear();
            for (int input : node->inputs) inputs.push_back(&values[input]);
            for (int output : node->outputs) outputs.push_back(&values[output]);
            if (outputs.empty()) outputs.push_back(&values[i]);
            step++;
            run();
            schedule();
            detach();
        }
        finish(open_task);
        for (Task &task : tasks) finish(task);
        tasks.clear();
    }

    // An output that the rule leaves alone gets a buffer of its own.
    void run() {
        bool on_metal = node->on_gpu || pace.all_on_metal;
        backend = on_metal ? &METAL : &CPU;
        dispatches = 1;
        if (Rule rule = node->rule(on_metal)) {
            rule(*this);
        } else {
            unknown[node->operation->name]++;
        }
        for (Value *output : outputs) {
            if (output->buffer < 0) allocate(*output);
        }
    }

    // The work is taken to be slower than handing it out, so MLX gets as far ahead as it may.
    void schedule() {
        for (const auto *group : {&inputs, &outputs}) {
            for (Value *value : *group) {
                if (dispatches) open_task.elements += value->layout.data_size;
                buffers[value->buffer].last_step = step;
                if (value->buffer == out().buffer) continue;
                buffers[value->buffer].uses++;
                open_task.buffers.push_back(value->buffer);
            }
        }
        open_task.dispatches += dispatches + backend->dispatches_to_release;
        if (pace.stepwise) return finish(open_task);
        if (open_task.dispatches >= backend->dispatches_in_task ||
            open_task.elements >= backend->elements_in_task) {
            int64_t spare = open_task.dispatches % backend->dispatches_in_task;
            tasks.push_back(std::exchange(open_task, {}));
            if (backend == &CPU) open_task.dispatches = spare;
        }
        while (tasks.size() > TASKS_AHEAD || (!tasks.empty() && level > pace.headroom)) {
            finish(tasks.front());
            tasks.pop_front();
        }
    }

    // Each sibling has its own reference to each input.
    void detach() {
        for (Value *input : inputs) {
            if (!(input->uses -= outputs.size())) release(input->buffer);
        }
        for (Value *output : outputs) {
            done[output->node - graph.nodes.data()] = true;
            if (!output->uses) release(output->buffer);
        }
    }

    void finish(Task &task) {
        for (int buffer : std::exchange(task, {}).buffers) release(buffer);
    }

    int new_buffer(int64_t bytes, const Node *maker) {
        int64_t page = backend->page;
        if (bytes > page) bytes = (bytes + page - 1) / page * page;
        buffers.push_back({bytes, 1, int(maker - graph.nodes.data()), false, step, step});
        if ((level += bytes) > peak) {
            peak = level;
            buffers_at_peak = buffers.size();
        }
        return buffers.size() - 1;
    }

    void release(int buffer) {
        if (--buffers[buffer].uses) return;
        level -= buffers[buffer].bytes;
        buffers[buffer].freed = buffers.size();
    }
};
