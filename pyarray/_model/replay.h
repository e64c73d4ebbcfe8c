// MLX's evaluation with the arithmetic left out: which buffers it allocates, reuses and frees.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graph.h"

// MLX hands out work in tasks, and allocates for up to this many before it waits for one.
constexpr int64_t TASKS_AHEAD = 10;
// An input's buffer is reused for an output that is at most this much smaller.
constexpr int64_t DONATION_SLACK = 16384;

// Arithmetic is counted in multiply-adds. Moving an element through memory takes about as long as
// the first figure of them, and starting an operation as the second.
constexpr double ELEMENT_COST = 32, DISPATCH_COST = 20000;

// How long an operation's buffers are held after it has been handed out.
enum class Lag {
    none,
    usual,       // MLX gets as far ahead as it may.
    longest,     // The same, wherever earlier work has left the boundaries of its tasks.
    late,        // The same, and a GPU's task lets go only once the next has been handed out.
    until_wait,  // Then the peak is the same or lower in any other order.
};

struct Pace {
    int64_t headroom = NEVER;  // Past this rise MLX is over its limit, and waits for every task.
    Lag lag = Lag::usual;
    // Whether a GPU is also taken to copy the operands that the CPU would. Plans leave room for
    // that, since Metal's rules are from one version of MLX, and CUDA has none of its own.
    bool is_cautious = false;
    bool donates = true;
};

inline size_t search_width() {
    return std::max<int64_t>(1, from_environment("MLX_BFS_MAX_WIDTH", 20));
}

struct Buffer {
    int64_t bytes;
    long uses;
    int node;  // Whose output or working space it first was.
    bool is_workspace = false;
    int64_t first_step = 0, last_step = 0;
    int64_t freed = NEVER;  // How many buffers there had been by then.
    int64_t slack = 0;      // How much larger it may be if it comes from MLX's cache.
    int64_t task = -1;      // The last that counted its elements.
};

struct Value {
    const Node *node;
    long uses;
    int buffer;
    Layout layout;
    const Value *source = nullptr;  // The input whose buffer it shares.
    bool is_its_source = false;     // It is that input, passed on unchanged.

    const Node *operator->() const { return node; }
};

inline Layout dense(const Dims &shape) {
    Layout layout = {{1, true, true, true}, Dims(shape.size())};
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
    int64_t slack = 0, padded_peak = 0;  // With each buffer as large as the cache could make it.
    int64_t first_temporary = 0, buffers_at_peak = 0;
    int64_t last_high = 0;  // The level once the last operation had allocated.

    // The operation that a rule is called for.
    const Node *node = nullptr;
    std::vector<Value *> inputs, outputs;
    std::vector<const Value *> offered;  // The inputs whose buffers it would take, were they free.
    int dispatches = 0;

    // It stands before the graph's first operation, with what is resident evaluated.
    Replay(const Graph &graph, Pace pace)
        : graph(graph), pace(pace), consumers(graph.nodes.size()) {
        for (const LeafBuffer &leaf : graph.buffers) {
            buffers.push_back({leaf.bytes, leaf.uses, leaf.node});
        }
        values.reserve(graph.nodes.size());
        for (const Node &each : graph.nodes) {
            values.push_back({&each, each.uses, each.buffer, each.layout});
            done.push_back(!each.operation);
        }
        for (const Node &each : graph.nodes) {
            for (int input : each.inputs) values[input].uses += each.is_traced;
        }
        make_resident();
    }

    void evaluate() {
        for (const std::vector<int> &stage : graph.stages) {
            for (int i : order_for(stage)) perform(i);
            end_stage(stage);
        }
        evaluate(graph.roots);
    }

    void end_stage(const std::vector<int> &stage) {
        wait();
        for (int i : stage) drop(values[i], 1);
    }

    std::vector<int> order_for(const std::vector<int> &roots) {
        return evaluation_order(graph, roots, done, search_width(), consumers);
    }

    void perform(int i) {
        node = &graph.nodes[i];
        inputs.clear();
        outputs.clear();
        offered.clear();
        for (int input : node->inputs) inputs.push_back(&values[input]);
        for (int output : graph.outputs(i)) outputs.push_back(&values[output]);
        order.push_back(i);
        step++;
        run();
        last_high = level;
        schedule();
        detach();
    }

    void wait() {
        finish(open_task);
        for (Task &task : tasks) finish(task);
        tasks.clear();
        for (auto [from, to] : std::exchange(chances, {})) inherit(buffers[from], buffers[to]);
    }

    // Of the operation that was performed last.
    double arithmetic() const {
        if (!dispatches) return 0;
        int64_t elements = 0;
        for (const Value *output : outputs) elements += output->layout.data_size;
        for (const Value *input : inputs) {
            elements = std::max(elements, std::min(input->layout.data_size, input->node->size));
        }
        if (node->operation->traits.writes_last_input) elements = inputs.back()->node->size;
        // So that reading a weight again for each use stays within what a plan may repeat.
        if (node->operation->traits.reads != Reads::nothing) elements /= 4;
        auto products = node->operation->traits.products;
        return DISPATCH_COST + std::max(ELEMENT_COST * elements, products ? products(*this) : 0);
    }

    bool is_alive_at_peak(int64_t buffer) const {
        return buffer < buffers_at_peak && buffers[buffer].freed >= buffers_at_peak;
    }

    // What rules are made of.

    Value &in(size_t i = 0) { return *inputs.at(i); }
    Value &out(size_t i = 0) { return *outputs.at(i); }
    const Dims &settings() const { return node->settings.value(); }
    const Gpu &gpu() const { return graph.gpu.value(); }

    void allocate(Value &output) { allocate(output, dense(output->shape)); }

    void allocate(Value &output, Layout layout) {
        output.layout = std::move(layout);
        output.buffer = new_buffer(output.layout.data_size * output->itemsize, output.node);
    }

    void share(Value &output, const Value &input, Layout layout) {
        output.layout = std::move(layout);
        output.source = &input;
        buffers[output.buffer = input.buffer].uses++;
    }

    // Ask this last, of an input whose buffer will be taken if so.
    bool is_only_use(const Value &input) {
        offered.push_back(&input);
        return pace.donates && input.uses == 1 && buffers[input.buffer].uses == 1;
    }

    bool fits(const Value &input, const Value &output) const {
        return buffers[input.buffer].bytes <= output->nbytes() + DONATION_SLACK;
    }

    bool can_donate(const Value &input, const Value &output) {
        bool can = input->itemsize == output->itemsize && fits(input, output) && is_only_use(input);
        if (can) allow_for_no_reuse(input, output);
        return can;
    }

    // On Metal a buffer from the cache can be a page larger than a new one, which is too large to
    // be reused. The output then gets a buffer of its own, and the task holds the input's.
    void allow_for_no_reuse(const Value &input, const Value &output) {
        const Buffer &buffer = buffers[input.buffer];
        int64_t largest = buffer.bytes + buffer.slack - graph.allocator.page;
        if (largest <= output->nbytes() + DONATION_SLACK) return;
        open_task.slack += largest;
        padded_peak = std::max(padded_peak, level + (slack += largest));
    }

    // Memory that lasts until the operation has run.
    void workspace(int64_t elements, int64_t itemsize) {
        int buffer = new_buffer(elements * itemsize, node);
        open_task.elements += elements;
        buffers[buffer].is_workspace = true;
        open_task.buffers.push_back(buffer);
        dispatches++;
    }

private:
    struct Task {
        int64_t dispatches = 0, elements = 0;
        std::vector<int> buffers;  // Held until it has run.
        int64_t end = 0;           // What had been handed out with it.
        int64_t slack = 0;         // See `allow_for_no_reuse`.
    };

    std::vector<bool> done;
    std::vector<int> consumers;
    const Backend *backend = &CPU;
    Task open_task;
    std::deque<Task> tasks;
    std::vector<std::pair<int, int>> chances;  // Since the last wait: see `inherit`.
    int64_t step = 0;
    int64_t handed_out = 0;  // A whole task of any backend counts as `TASK`.
    static constexpr int64_t TASK = CPU.dispatches_in_task;

    void make_resident() {
        Pace later = std::exchange(pace, {.lag = Lag::none});
        evaluate(graph.resident);
        pace = later;
        std::vector<bool> counted(buffers.size());
        for (int i : graph.resident) {
            size_t buffer = values[i].buffer;
            if (buffer < graph.buffers.size() || counted[buffer]) continue;
            counted[buffer] = true;
            resident_bytes += buffers[buffer].bytes;
        }
        level = peak = padded_peak = resident_bytes;
        first_temporary = buffers_at_peak = buffers.size();
        unknown.clear();
        order.clear();
    }

    void evaluate(const std::vector<int> &roots) {
        for (int root : roots) values[root].uses++;
        for (int i : order_for(roots)) perform(i);
        wait();
    }

    // An output that the rule leaves alone gets a buffer of its own.
    void run() {
        backend = node->on_gpu ? &gpu() : &CPU;
        dispatches = 1;
        if (Rule rule = node->rule()) {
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
        // MLX holds all siblings but the one that it came upon, and that depends on its order.
        bool holds_all = pace.lag == Lag::until_wait && outputs.size() > 1;
        int not_held = holds_all ? -1 : values[node - graph.nodes.data()].buffer;
        for (const auto *group : {&inputs, &outputs}) {
            for (Value *value : *group) {
                if (dispatches && node->on_gpu) count(*value, group == &inputs);
                buffers[value->buffer].last_step = step;
                if (value->buffer == not_held) continue;
                buffers[value->buffer].uses++;
                open_task.buffers.push_back(value->buffer);
            }
        }
        open_task.dispatches += dispatches + backend->dispatches_to_release;
        if (pace.lag == Lag::none) return finish(open_task);
        if (pace.lag == Lag::until_wait) {
            for (const Value *input : offered) chances.emplace_back(input->buffer, out().buffer);
            return;
        }
        // The CPU's count goes on from earlier work, so a task can end with any operation.
        bool ends_anywhere = pace.lag != Lag::usual && backend == &CPU;
        if (ends_anywhere) {
            hand_out(open_task.dispatches);
        } else if (open_task.dispatches >= backend->dispatches_in_task ||
                   open_task.elements >= backend->elements_in_task) {
            int64_t spare = open_task.dispatches % backend->dispatches_in_task;
            hand_out(TASK);
            if (backend == &CPU) open_task.dispatches = spare;
        }
        catch_up(ends_anywhere ? TASK - 1 : 0);
    }

    // If a buffer's other readers finish early, the last takes it over, though it may have read
    // only a slice. Its result then keeps all of that buffer.
    void inherit(const Buffer &from, Buffer &to) {
        if (from.uses || from.bytes <= to.bytes) return;
        if (to.uses) level += from.bytes - to.bytes;
        to.bytes = from.bytes;
    }

    // Metal counts each buffer once in a task, and CUDA each input every time.
    void count(const Value &value, bool is_input) {
        bool is_new = std::exchange(buffers[value.buffer].task, handed_out) != handed_out;
        if (gpu().is_cuda ? is_input : is_new) open_task.elements += value.layout.data_size;
    }

    void hand_out(int64_t share) {
        open_task.end = handed_out += share;
        tasks.push_back(std::exchange(open_task, {}));
    }

    // MLX waits if too many tasks are out, and for all of them while it is over its limit. It
    // cannot wait for what is `unclosed`: in no task yet.
    void catch_up(int64_t unclosed) {
        // Metal wakes the host before a finished command buffer has let go of its inputs.
        int64_t late = pace.lag == Lag::late && node->on_gpu ? TASK : 0;
        for (; !tasks.empty(); tasks.pop_front()) {
            int64_t ahead = unclosed + late + (level > pace.headroom ? 0 : TASK * TASKS_AHEAD);
            if (handed_out - tasks.front().end < ahead) break;
            finish(tasks.front());
        }
    }

    // Each sibling has its own reference to each input.
    void detach() {
        for (Value *input : inputs) drop(*input, outputs.size());
        for (Value *output : outputs) {
            done[output->node - graph.nodes.data()] = true;
            if (!output->uses) release(output->buffer);
        }
    }

    void drop(Value &value, long uses) {
        if (!(value.uses -= uses)) release(value.buffer);
    }

    void finish(Task &task) {
        for (int buffer : task.buffers) release(buffer);
        task.buffers.clear();
        slack -= task.slack;
        task.dispatches = task.elements = task.slack = 0;
    }

    int new_buffer(int64_t bytes, const Node *maker) {
        int64_t page = graph.allocator.page;
        if (bytes > page) bytes = (bytes + page - 1) / page * page;
        buffers.push_back({bytes, 1, int(maker - graph.nodes.data()), false, step, step});
        if ((level += bytes) > peak) {
            peak = level;
            buffers_at_peak = buffers.size();
        }
        slack += buffers.back().slack = std::min(bytes, graph.allocator.cache_slack);
        padded_peak = std::max(padded_peak, level + slack);
        return buffers.size() - 1;
    }

    void release(int buffer) {
        if (--buffers[buffer].uses) return;
        level -= buffers[buffer].bytes;
        slack -= buffers[buffer].slack;
        buffers[buffer].freed = buffers.size();
    }
};

// The rise with the worst luck in MLX's timing and in the buffers that it reuses. One stream can fall
// any distance behind another.
inline int64_t highest_rise_of(const Graph &graph) {
    Lag lag = graph.has_several_streams ? Lag::until_wait : Lag::late;
    Replay replay(graph, {.lag = lag, .is_cautious = true});
    replay.evaluate();
    return replay.padded_peak;
}
