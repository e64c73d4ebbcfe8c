// Cutting a whole graph: finding its regions from the results backwards, and writing their pieces.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "../pieces.h"
#include "regions.h"

class Cutter {
public:
    // The `untouched` nodes are neither cut nor made by joining pieces.
    Cutter(const Survey &survey, int64_t limit, const std::vector<int> &untouched)
        : survey(survey), graph(survey.graph), regions(survey, limit), next(graph.nodes.size()) {
        for (int i : untouched) regions.is_untouched[i] = true;
    }

    // Nothing if they would be too many, or would leave out what plain evaluation is seen to do.
    std::optional<Cuts> cuts(size_t most_pieces) {
        for (int i : survey.order) regions.is_whole[i] = survey.is_compared_with_its_own(i);
        for (int root : graph.roots) regions.is_whole[root] = true;
        for (auto i = survey.order.rbegin(); i != survey.order.rend(); i++) {
            const Node &node = graph.nodes[*i];
            if (!regions.is_whole[*i]) {
                auto is_made = [&](int sibling) -> bool { return regions.is_whole[sibling]; };
                bool is_expected = survey.facts[*i].is_held || node.communicates();
                if (is_expected && std::ranges::none_of(graph.outputs(*i), is_made)) return {};
            } else if (std::optional<Region> region = regions.ending_at(*i)) {
                write(*region);
            } else {
                for (int input : node.inputs) regions.is_whole[input] = true;
            }
            if (regions.is_exhausted() || found.pieces.size() > most_pieces) return {};
        }
        return std::move(found);
    }

private:
    // A node that has the value of a box of another.
    struct Held {
        int node;
        Box box;
    };

    const Survey &survey;
    const Graph &graph;
    Regions regions;
    Cuts found;
    int next;
    // Regions with the same tiles share their pieces.
    std::map<std::pair<int, Box>, int> written;

    int add(int original, Making making, const Box &box, std::vector<int> inputs,
            Settings settings = {}) {
        found.pieces.push_back(
            {next, original, making, shape_of(box), std::move(inputs), std::move(settings)});
        auto siblings = graph.outputs(original);
        if (making != Making::again) return next++;
        int first = std::exchange(next, next + siblings.size());
        return first + (std::ranges::find(siblings, original) - siblings.begin());
    }

    int sliced(int original, const Held &held, const Box &box) {
        if (box == held.box) return held.node;
        Dims settings(box.size(), 1);
        for (size_t k = 0; k < box.size(); k++) {
            settings.push_back(box[k].start - held.box[k].start);
        }
        return add(original, Making::slice, box, {held.node}, settings);
    }

    int computed(int node, const Part &part, const std::map<int, Held> &pieces) {
        std::vector<int> inputs;
        Dims first_shape;
        for (size_t i = 0; i < part.inputs.size(); i++) {
            if (!part.inputs[i]) continue;
            int input = graph.nodes[node].inputs[part.first_input + i];
            if (inputs.empty()) first_shape = shape_of(*part.inputs[i]);
            auto piece = pieces.find(input);
            regions.is_whole[input] = regions.is_whole[input] || piece == pieces.end();
            Held held = piece == pieces.end() ? Held{input, whole(graph.nodes[input].shape)}
                                              : piece->second;
            inputs.push_back(sliced(node, held, *part.inputs[i]));
        }
        // MLX's own functions would make no node of these.
        bool is_view = part.making != Making::again && part.making != Making::gather;
        bool reverses = part.settings && std::ranges::count(*part.settings, -1);
        if (is_view && !reverses && first_shape == shape_of(part.box)) return inputs[0];
        return add(node, part.making, part.box, std::move(inputs), part.settings);
    }

    int tile(const Region &region, size_t t) {
        std::map<int, Held> pieces;
        for (const Member &member : region.members) {
            if (!member.boxes[t]) continue;
            const Box &box = *member.boxes[t];
            bool is_end = &member == &region.members.back();
            auto known = is_end ? written.end() : written.find({member.node, box});
            int made = known != written.end() ? known->second : -1;
            if (made < 0) {
                const Part &part = *member.parts[t];
                made = sliced(member.node, {computed(member.node, part, pieces), part.box}, box);
            }
            if (!is_end) written.emplace(std::pair(member.node, box), made);
            pieces.emplace(member.node, Held{made, box});
        }
        return pieces.at(region.members.back().node).node;
    }

    // Each tile is written into one buffer, which every join takes over from the one before.
    int joined(int end, const Region &region) {
        const Box all = whole(region.joined);
        int so_far = -1;
        for (size_t t = 0; t < region.tiles.size(); t++) {
            const Box &place = region.places[t];
            int piece = tile(region, t);
            if (!t) {
                int any = sliced(end, {piece, place}, Box(all.size(), {0, 1}));
                so_far = add(end, Making::broadcast, all, {any});
            }
            Dims starts;
            for (Range range : place) starts.push_back(range.start);
            so_far = add(end, Making::join, all, {so_far, piece}, starts);
        }
        return so_far;
    }

    void write(const Region &region) {
        int end = region.members.back().node;
        const Box all = whole(graph.nodes[end].shape);
        if (region.tiles.size() == 1) {
            add(end, Making::contiguous, all, {tile(region, 0)}, Dims{false});
        } else if (int parts = joined(end, region); region.joined != graph.nodes[end].shape) {
            add(end, Making::again, all, {parts});
        }
        next--;
        found.pieces.back().node = end;
        note_saving(region);
    }

    void note_saving(const Region &region) {
        const Member &largest = region.members[region.largest], *shown = &largest;
        const Facts &its = survey.facts[largest.node];
        // A batch of products is computed as one matrix, and then given its shape.
        for (const Member &member : region.members) {
            const Node &node = graph.nodes[member.node];
            bool is_batch = node.operation->cut == cuts::reshape && node.inputs[0] == largest.node;
            if (is_batch && graph.nodes[largest.node].operation->traits.products) shown = &member;
        }
        const Dims &shape = graph.nodes[shown->node].shape;
        Saving saving = {largest.node, shown->node, its.bytes + its.workspace};
        for (const std::optional<Box> &box : largest.boxes) saving.pieces += box.has_value();
        saving.is_sliced = saving.pieces == 1 || largest.computed <= 0.5;
        for (size_t k = 0; k < shape.size(); k++) {
            auto is_cut = [&](const auto &box) { return box && (*box)[k].length() < shape[k]; };
            bool is_tiled = shown == &region.members.back() && region.counts[k] > 1;
            if (is_tiled || std::ranges::any_of(shown->boxes, is_cut)) saving.axes.push_back(k);
        }
        found.savings.push_back(std::move(saving));
    }
};
