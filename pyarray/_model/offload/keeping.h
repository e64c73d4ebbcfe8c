// Choosing which weights to keep in memory, and evicting the rest.
//
// Those that come back soonest stay. Dropping the least recently used would read a whole model at
// each step. Here a loop keeps a fixed part of its weights, and a new loop takes over at its second
// step.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "mlx/memory.h"
#include "tensors.h"

namespace offload {

// The spans that an evaluation reads. Each has the bytes of all the weights that one of its readers
// needs at once.
using Uses = std::map<Spans::value_type, int64_t>;

// The most that an evaluation adds to memory beside its weights.
struct Rise {
    int64_t least = 0;    // If it waits after each operation.
    int64_t highest = 0;  // With no plan.
};

inline void note_use(Tensor &tensor, Span span) {
    // Slices that move along a tensor never come back.
    constexpr size_t MOST_PARTS = 4096;
    if (tensor.parts.size() > MOST_PARTS && !tensor.parts.contains(span)) {
        std::erase_if(tensor.parts, [](auto &each) { return !each.second.kept; });
    }
    Part &part = tensor.parts[span];
    if (part.last_use && part.last_use < now) part.period = now - part.last_use;
    part.last_use = now;
}

// Of the memory that is active, what evicting could give back.
inline int64_t evictable_bytes() {
    int64_t total = 0;
    for (const std::shared_ptr<Tensor> &tensor : Tensor::in_memory()) {
        for (auto &[_, part] : tensor->parts) {
            if (part.kept && !part.is_shared()) total += part.kept->buffer_size();
        }
    }
    return total;
}

class Keeping {
public:
    Keeping(const Uses &uses) {
        for (auto &[use, together] : uses) add(use.first, use.second, together);
        for (const std::shared_ptr<Tensor> &tensor : Tensor::in_memory()) {
            for (auto &[span, part] : tensor->parts) {
                if (part.kept && !uses.contains({tensor, span})) add(tensor, span, 0);
            }
        }
        // Large weights come first, since each that is not kept widens the window.
        std::ranges::sort(candidates, {}, [](const Candidate &each) {
            return std::tuple(each.wait, -each.bytes, !each.is_kept, each.priority);
        });
    }

    // Evicts what must go for memory to stay within `limit`. Returns the spans to read and keep.
    Spans make_room(int64_t limit, Rise rise) {
        int64_t room = limit - int64_t(mx::get_active_memory()) - rise.least;
        for (const Candidate &each : candidates) room += each.is_kept ? each.bytes : 0;
        for (int64_t window = -1, needed = 0; needed > window;) {
            window = needed;
            // A weight that is idle is not worth the plan that keeping it would take.
            int64_t left = room - window, spare = window ? 0 : rise.highest - rise.least;
            int64_t largest = 0, all = 0;  // Of what would be read.
            for (Candidate &each : candidates) {
                each.stays = each.bytes + (each.wait > longest_wait ? spare : 0) <= left;
                left -= each.stays ? each.bytes : 0;
                if (each.stays || !each.together) continue;
                largest = std::max(largest, each.together);
                all += each.bytes;
            }
            // The window has room to read one operation's weights while another's are in use.
            needed = std::min(2 * largest, all);
        }
        Spans wanted;
        for (const Candidate &each : candidates) {
            if (each.is_kept && !each.stays) each.tensor->evict(each.span);
            if (each.stays && !each.is_kept) wanted.emplace_back(each.tensor, each.span);
        }
        return wanted;
    }

private:
    struct Candidate {
        std::shared_ptr<Tensor> tensor;
        Span span;
        int64_t bytes, together;
        int wait;  // The logarithm of how long it goes unused, so that small changes do not count.
        uint32_t priority;
        bool is_kept, stays = false;
    };

    std::vector<Candidate> candidates;
    int longest_wait = 0;  // Of those that the evaluation reads.

    void add(const std::shared_ptr<Tensor> &tensor, Span span, int64_t together) {
        const Part &part = tensor->parts[span];
        if (part.kept && part.is_shared()) return;
        int64_t idle = part.last_use ? now - part.last_use : NEVER;
        int wait = std::bit_width(uint64_t(together ? idle : std::max(idle, part.period)));
        if (together) longest_wait = std::max(longest_wait, wait);
        int64_t bytes = part.kept ? part.kept->buffer_size() : allocated_for(span.bytes);
        candidates.push_back({tensor, span, bytes, together, wait, part.priority, bool(part.kept)});
    }
};

}  // namespace offload
