// Remembering plans, for the next graph of the same structure.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "../chunk/search.h"

// All that a plan depends on. It is compared whole: a plan for another graph would change values.
inline std::string structure_of(const Graph &graph, bool for_cuts) {
    std::string text;
    auto put = [&](uint64_t number) {
        for (; number > 127; number >>= 7) text.push_back(char(number | 128));
        text.push_back(char(number));
    };
    auto put_all = [&](const auto &numbers) {
        put(numbers.size());
        for (int64_t number : numbers) put(number);
    };
    put(for_cuts);
    put(graph.nodes.size());
    for (const Node &node : graph.nodes) {
        put(reinterpret_cast<uintptr_t>(node.operation));
        put(reinterpret_cast<uintptr_t>(node.dtype));
        put(node.uses);
        put_all(node.shape);
        if (node.operation) {
            put(node.on_gpu | node.compares << 1);
            put_all(node.inputs);
            put_all(node.outputs);
            // Each batch of a data set starts elsewhere. That counts only if the slice can move.
            bool is_fixed = node.operation->cut == cuts::slice &&
                            (!for_cuts || !graph.nodes[node.inputs.at(0)].operation);
            auto settings = node.settings ? std::span(*node.settings) : std::span<const int64_t>();
            put_all(is_fixed ? settings.first(settings.size() / 2) : settings);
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
    put(std::bit_cast<uint64_t>(graph.spare_arithmetic.value_or(-1)));
    return text;
}

// What planning may take. A remembered step is about 100 bytes. While a graph is planned, each of
// its nodes and pieces is about 2,000 bytes and 20 microseconds.
struct Allowance {
    size_t remembered_steps, pieces, nodes_and_pieces;
};

constexpr Allowance FOR_A_BUDGET = {500'000, 100'000, SIZE_MAX};
// A report is made unasked, so it gives up sooner. A budget then finds at least what it found.
constexpr Allowance FOR_A_REPORT = {100'000, 100'000, 40'000};

class Plans {
public:
    explicit Plans(Allowance allowance) : allowance(allowance) {}

    // The one of least arithmetic that fits, or else the lowest, which may not fit. With no room
    // it is the lowest. It has cuts only if it may, and no plan without them fits.
    SharedPlan within(const Graph &graph, int64_t room, bool may_cut) {
        SharedPlan uncut = remembered(graph, room, false, [&](const Entry &entry) {
            Search search(graph);
            std::shared_ptr<Plan> plan = room > 0 ? search.within(room) : nullptr;
            if (!plan && entry.lowest) return std::pair(entry.lowest, true);
            bool is_lowest = !plan;
            if (is_lowest) plan = search.lowest();
            Replay plain(graph, {});
            plain.evaluate();
            plan->plain_peak = plain.peak;
            return std::pair(SharedPlan(plan), is_lowest);
        });
        if (!may_cut || (room > 0 && uncut->peak <= room)) return uncut;
        if (graph.nodes.size() >= allowance.nodes_and_pieces) return uncut;
        size_t pieces = std::min(allowance.pieces, allowance.nodes_and_pieces - graph.nodes.size());
        return remembered(graph, room, true, [&](const Entry &) {
            SharedPlan plan = SearchWithCuts(graph, uncut, pieces).within(room);
            return std::pair(plan, plan->peak > room);
        });
    }

private:
    struct Entry {
        std::string structure;
        int64_t room = 0;  // What `plan` was made for.
        SharedPlan plan = nullptr, lowest = nullptr;

        size_t steps() const {
            auto count = [](const SharedPlan &it) {
                return it ? it->steps.size() + it->cuts.pieces.size() : 0;
            };
            return 1 + count(plan) + count(lowest);
        }
    };

    static constexpr size_t MOST_ENTRIES = 256;
    Allowance allowance;
    std::list<Entry> entries;  // The latest first. That one stays, whatever its size.

    // `search` gives a plan, and whether that is the lowest.
    SharedPlan remembered(const Graph &graph, int64_t room, bool for_cuts, auto search) {
        Entry &entry = entry_for(structure_of(graph, for_cuts));
        if (room <= 0) {
            if (!entry.lowest) entry.lowest = search(entry).first;
            return trimmed(entry.lowest);
        }
        bool has_more_room = room - room / (SPARE_PART / 2) > entry.room;
        bool was_lowest = entry.plan == entry.lowest && room <= entry.room;
        if (!entry.plan || has_more_room || (entry.plan->peak > room && !was_lowest)) {
            auto [plan, is_lowest] = search(entry);
            entry.plan = plan;
            entry.room = room;
            if (is_lowest) entry.lowest = plan;
        }
        return trimmed(entry.plan);
    }

    Entry &entry_for(std::string structure) {
        auto found = std::ranges::find(entries, structure, &Entry::structure);
        if (found == entries.end()) found = entries.insert(found, {std::move(structure)});
        entries.splice(entries.begin(), entries, found);
        return entries.front();
    }

    SharedPlan trimmed(SharedPlan plan) {
        size_t steps = 0;
        for (const Entry &entry : entries) steps += entry.steps();
        while (entries.size() > (steps > allowance.remembered_steps ? 1 : MOST_ENTRIES)) {
            steps -= entries.back().steps();
            entries.pop_back();
        }
        return plan;
    }
};
