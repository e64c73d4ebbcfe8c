// Choosing regions. A region computes one node, its *end*, tile by tile. Its other members exist
// only in pieces: for each tile, the box that the tile needs. All else that it reads is whole.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "survey.h"

struct Member {
    int node;
    std::vector<std::optional<Box>> boxes;     // For each tile, if it needs any.
    std::vector<std::unique_ptr<Part>> parts;  // How to compute those.
    int64_t piece = 0;                         // The bytes of the largest, with its workspace.
    double wanted = 0, computed = 0;           // All its boxes and all its parts, over its size.
};

struct Region {
    Dims counts;                  // Of tiles along each axis.
    std::vector<Box> tiles;       // Of the end, or of its input if it reduces in any order.
    std::vector<Box> places;      // Where each tile's result goes.
    Dims joined;                  // The shape of all those. A reduction's can still need reducing.
    std::vector<Member> members;  // Each after its inputs.
    int largest = -1;             // The member that would take the most if it were whole.
    int64_t piece = 0;
    int64_t forced = 0;  // The largest buffer that has to be whole because of these tiles.
    double parts = 0;    // Its own size in memory, counted in parts.
};

class Regions {
public:
    std::vector<bool> is_whole;      // Known to be needed so, and then never a member.
    std::vector<bool> is_untouched;  // Never a member, nor an end.

    // It aims at no buffer above `limit`, with its workspace.
    Regions(const Survey &survey, int64_t limit)
        : is_whole(survey.facts.size()), is_untouched(is_whole), survey(survey),
          graph(survey.graph), facts(survey.facts), limit(limit), stakes(survey.stakes(limit)) {}

    bool is_exhausted() const { return effort > MOST_EFFORT; }

    // The tiles are halved until they are small enough. Nothing if no tiles would save memory.
    std::optional<Region> ending_at(int end) {
        const Node &node = graph.nodes[end];
        int64_t stake = 0;
        for (int input : node.inputs) stake = std::max(stake, is_whole[input] ? 0 : stakes[input]);
        if (!facts[end].can_be_cut || is_untouched[end] || !node.outputs.empty()) return {};
        if (std::max(stake, facts[end].workspace) <= limit) return {};
        std::optional<Region> best, now = grown(end, Dims(node.shape.size(), 1));
        for (int64_t least = stake + facts[end].allocates; now;) {
            int64_t joined = now->tiles.size() > 1 ? node.nbytes() : 0;
            int64_t memory = now->forced + now->piece + joined;
            bool is_best = now->largest >= 0 && memory < least - least / WORTHWHILE_PART;
            bool has_begun = joined || (is_best && !now->forced);
            auto next = has_begun && now->piece <= limit ? std::nullopt : finer(end, *now);
            if (is_best) {
                least = memory;
                best = std::move(now);
            }
            now = std::move(next);
        }
        if (!best) return {};
        return row_by_row(end, std::move(*best));
    }

private:
    // Finer tiles, or tiles along an inner axis, have to save this part of the memory.
    static constexpr int64_t WORTHWHILE_PART = 8;
    // A node is left whole if its pieces overlap so that they add up to more than this many of it.
    static constexpr double MOST_OVERLAP = 1.5;
    // What is also read outside a region may be computed again there. That is worth it only for
    // a buffer of this many times the limit.
    static constexpr int64_t SHARED_TIMES = 4;
    // More tiles than this are not worth having to save arithmetic alone.
    static constexpr int64_t MOST_ROWS = 256;
    // The parts that it may work out for one graph, at about a microsecond each.
    static constexpr int64_t MOST_EFFORT = 1'000'000;
    // The parts that one region may have, at about 400 bytes each. A few regions exist at once.
    static constexpr int64_t MOST_PARTS = 40'000;
    // As shares of a part: each of its inputs, of which a stack can have thousands, and a member's
    // place for a tile that does not need it.
    static constexpr double INPUT_SHARE = 0.2, PLACE_SHARE = 0.1;

    const Survey &survey;
    const Graph &graph;
    const std::vector<Facts> &facts;
    int64_t limit;
    double effort = 0;
    std::vector<int64_t> stakes;

    void spend(Region &region, double parts) {
        effort += parts;
        region.parts += parts;
    }

    bool may_grow(const Region &region) const {
        return region.parts <= MOST_PARTS && !is_exhausted();
    }

    bool reduces(int end) const { return cuts::reduces_in_any_order(graph.nodes[end]); }

    const Dims &tiled_shape(int end) const {
        return graph.nodes[reduces(end) ? graph.nodes[end].inputs[0] : end].shape;
    }

    // The same with more tiles along the axis where that leaves the least whole.
    std::optional<Region> finer(int end, const Region &now) {
        bool is_first = now.tiles.size() == 1;
        double factor = is_first ? 2 : std::min(2.0, double(now.piece) / limit);
        auto rank = [&](const Region &each, int64_t piece) {
            return std::tuple(each.largest < 0, each.forced, std::max(piece, limit));
        };
        std::optional<Region> best;
        for (size_t k = 0; k < now.counts.size() && !is_exhausted(); k++) {
            if (now.counts[k] == tiled_shape(end)[k]) continue;
            Dims counts = now.counts;
            counts[k] = std::ceil(counts[k] * factor);
            std::optional<Region> found = grown(end, counts);
            if (!found || (!is_first && found->piece >= now.piece)) continue;
            int64_t to_beat = best ? best->piece - best->piece / WORTHWHILE_PART : 0;
            if (!best || rank(*found, found->piece) < rank(*best, to_beat)) best = std::move(found);
        }
        return best;
    }

    // A slice of each row of a flattened batch is no box, so it needs all that lies between. With a
    // tile for each row, only the slice is computed.
    Region row_by_row(int end, Region region) {
        auto is_widened = [](const Member &it) { return it.computed > 2 * it.wanted; };
        if (std::ranges::none_of(region.members, is_widened)) return region;
        Dims counts = region.counts;
        for (size_t k = 0; k < counts.size(); k++) {
            counts[k] = tiled_shape(end)[k];
            if (size_of(whole(counts)) > MOST_ROWS) break;
            std::optional<Region> found = grown(end, counts);
            if (!found || found->largest < 0 || found->forced > region.forced) break;
            auto work = [](const Region &it) { return it.members[it.largest].computed; };
            if (2 * work(*found) < work(region)) return std::move(*found);
        }
        return region;
    }

    Region tiled(int end, const Dims &counts) const {
        Region region;
        region.tiles = region.places = {{}};
        for (size_t k = 0; k < counts.size(); k++) {
            std::vector<Range> ranges = survey.ranges(tiled_shape(end)[k], counts[k]);
            bool is_reduced = tiled_shape(end)[k] != graph.nodes[end].shape[k];
            std::vector<Box> tiles, places;
            for (size_t t = 0; t < region.tiles.size(); t++) {
                for (int64_t i = 0; Range range : ranges) {
                    tiles.emplace_back(region.tiles[t]).push_back(range);
                    Range place = is_reduced ? Range{0, 1}.moved(i++) : range;
                    places.emplace_back(region.places[t]).push_back(place);
                }
            }
            region.counts.push_back(ranges.size());
            region.joined.push_back(places.back().back().stop);
            region.tiles = std::move(tiles);
            region.places = std::move(places);
        }
        return region;
    }

    // From the end towards the inputs, so that each node is met after all its readers.
    std::optional<Region> grown(int end, const Dims &counts) {
        if (size_of(whole(counts)) > MOST_PARTS) return {};
        Region region = tiled(end, counts);
        Member last = {end, {region.places.begin(), region.places.end()}, {}};
        if (!(reduces(end) ? reduce_tiles(last, region) : find_parts(last, region))) return {};
        if (last.computed > MOST_OVERLAP) return {};
        std::map<int, Member> waiting;  // By place.
        std::set<int> inside;
        auto enter = [&](Member member) {
            inside.insert(member.node);
            ask_for_inputs(member, waiting, region);
            region.members.push_back(std::move(member));
        };
        for (enter(std::move(last)); !waiting.empty() && may_grow(region);) {
            Member member = std::move(waiting.extract(std::prev(waiting.end())).mapped());
            const Facts &its = facts[member.node];
            auto is_inside = [&](int reader) { return inside.contains(reader); };
            bool is_shared = !std::ranges::all_of(its.readers, is_inside);
            if (is_shared && its.weight / SHARED_TIMES <= limit) continue;
            if (!find_parts(member, region)) continue;
            bool is_smaller = member.piece < its.bytes + its.workspace;
            if (!its.bytes || (is_smaller && member.computed <= MOST_OVERLAP)) {
                enter(std::move(member));
            } else if (its.weight > limit) {
                region.forced = std::max(region.forced, its.weight);
            }
        }
        if (!may_grow(region)) return {};
        settle(region);
        return region;
    }

    bool find_parts(Member &member, Region &region) {
        const Node &node = graph.nodes[member.node];
        const Facts &its = facts[member.node];
        for (const std::optional<Box> &box : member.boxes) {
            member.parts.emplace_back();
            if (!box) continue;
            std::optional<Part> part = node.operation->cut(graph, node, *box);
            if (!part || !may_grow(region)) return false;
            spend(region, std::max(1.0, INPUT_SHARE * part->inputs.size()));
            double share = double(size_of(part->box)) / node.size;
            member.wanted += double(size_of(*box)) / node.size;
            member.computed += share;
            member.piece = std::max<int64_t>(member.piece, share * (its.bytes + its.workspace));
            member.parts.back() = std::make_unique<Part>(std::move(*part));
        }
        return true;
    }

    // MLX has no kernel for a reduction that reduces nothing.
    bool reduce_tiles(Member &end, Region &region) {
        const Node &node = graph.nodes[end.node];
        const Facts &its = facts[end.node];
        for (size_t t = 0; t < region.tiles.size(); t++) {
            int64_t read = size_of(region.tiles[t]), made = size_of(region.places[t]);
            if (read == made) return false;
            spend(region, 1);
            end.parts.emplace_back(new Part{region.places[t], {region.tiles[t]}});
            double share = double(read) / graph.nodes[node.inputs[0]].size;
            end.computed += share;
            end.piece = std::max<int64_t>(end.piece, made * node.itemsize + share * its.workspace);
        }
        int64_t results = size_of(whole(region.joined));
        if (results > node.size) region.forced = results * node.itemsize;
        return true;
    }

    void ask_for_inputs(const Member &reader, std::map<int, Member> &waiting, Region &region) {
        const std::vector<int> &inputs = graph.nodes[reader.node].inputs;
        for (size_t t = 0; t < reader.parts.size() && may_grow(region); t++) {
            const Part *part = reader.parts[t].get();
            for (size_t k = 0; part && k < part->inputs.size() && may_grow(region); k++) {
                int i = inputs[part->first_input + k];
                if (!part->inputs[k] || is_whole[i] || is_untouched[i] || stakes[i] <= limit) {
                    continue;
                }
                Member &input = waiting[facts[i].place];
                input.node = i;
                if (input.boxes.empty()) spend(region, PLACE_SHARE * reader.parts.size());
                input.boxes.resize(reader.parts.size());
                widen(input.boxes[t], *part->inputs[k]);
            }
        }
    }

    // Leaves out the members that follow from nothing large.
    void settle(Region &region) const {
        std::vector<Member> all = std::exchange(region.members, {});
        std::set<int> kept;
        int64_t most = limit;
        for (auto member = all.rbegin(); member != all.rend(); member++) {
            const Facts &its = facts[member->node];
            bool is_end = member + 1 == all.rend();
            int64_t saved = its.workspace + (is_end ? 0 : its.bytes);
            auto is_kept = [&](int input) { return kept.contains(input); };
            bool follows = std::ranges::any_of(graph.nodes[member->node].inputs, is_kept);
            if (!is_end && !follows && its.bytes <= limit) continue;
            if (saved > most && member->piece < its.bytes + its.workspace) {
                region.largest = region.members.size();
                most = saved;
            }
            kept.insert(member->node);
            region.piece = std::max(region.piece, member->piece);
            region.members.push_back(std::move(*member));
        }
    }
};
