// Remembering plans, for the next graph of the same structure.
#pragma once

#include <list>

#include "search.h"

// All that a plan depends on. It is compared whole: a plan for another graph would change values.
inline std::string structure_of(const Graph &graph) {
    std::string text;
    auto put = [&](uint64_t number) {
        for (; number > 127; number >>= 7) text.push_back(char(number | 128));
        text.push_back(char(number));
    };
    auto put_all = [&](const auto &numbers) {
        put(numbers.size());
        for (int64_t number : numbers) put(number);
    };
    put(graph.nodes.size());
    for (const Node &node : graph.nodes) {
        put(reinterpret_cast<uintptr_t>(node.operation));
        put(node.itemsize);
        put(node.uses);
        put_all(node.shape);
        if (node.operation) {
            put(node.on_gpu);
            put_all(node.inputs);
            put_all(node.outputs);
            node.settings ? put_all(*node.settings) : put(0);
        } else {
            put(node.buffer);
            put(node.layout.data_size);
            put(node.layout.contiguous | node.layout.row << 1 | node.layout.column << 2);
            put_all(node.layout.strides);
        }
    }
    for (const LeafBuffer &buffer : graph.buffers) {
        put(buffer.bytes);
        put(buffer.uses);
    }
    for (const auto *list : {&graph.roots, &graph.resident, &graph.communications}) put_all(*list);
    put(graph.spare_arithmetic.value_or(-1));
    return text;
}

class Plans {
public:
    // The one of least arithmetic that fits, or else the lowest, which may not fit.
    SharedPlan within(const Graph &graph, int64_t room) {
        Entry &entry = entry_for(graph);
        bool has_more_room = room - room / (SPARE_PART / 2) > entry.room;
        bool was_lowest = entry.plan == entry.lowest && room <= entry.room;
        if (!entry.plan || has_more_room || (entry.plan->peak > room && !was_lowest)) {
            Search search(graph);
            SharedPlan plan = search.within(room);
            if (!plan && !entry.lowest) entry.lowest = search.lowest();
            entry.plan = plan ? plan : entry.lowest;
            entry.room = room;
        }
        return trimmed(entry.plan);
    }

    SharedPlan lowest(const Graph &graph) {
        Entry &entry = entry_for(graph);
        if (!entry.lowest) entry.lowest = Search(graph).lowest();
        return trimmed(entry.lowest);
    }

private:
    struct Entry {
        std::string structure;
        int64_t room = 0;  // What `plan` was made for.
        SharedPlan plan = nullptr, lowest = nullptr;

        size_t steps() const {
            return 1 + (plan ? plan->steps.size() : 0) + (lowest ? lowest->steps.size() : 0);
        }
    };

    // A step takes about 100 bytes. The latest entry stays, whatever its size.
    static constexpr size_t MOST_STEPS = 500'000, MOST_ENTRIES = 256;
    std::list<Entry> entries;  // The latest first.

    Entry &entry_for(const Graph &graph) {
        std::string structure = structure_of(graph);
        auto found = std::ranges::find(entries, structure, &Entry::structure);
        if (found == entries.end()) found = entries.insert(found, {std::move(structure)});
        entries.splice(entries.begin(), entries, found);
        return entries.front();
    }

    SharedPlan trimmed(SharedPlan plan) {
        size_t steps = 0;
        for (const Entry &entry : entries) steps += entry.steps();
        while (entries.size() > MOST_ENTRIES || (entries.size() > 1 && steps > MOST_STEPS)) {
            steps -= entries.back().steps();
            entries.pop_back();
        }
        return plan;
    }
};
