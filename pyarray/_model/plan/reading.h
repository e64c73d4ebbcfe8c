// The reads of a plan. They begin stages before their weights are needed, and go on beside the
// work. A node gets its data only once that is whole, so after a failed read it is still pending.
// And no GPU waits for a disk, which macOS would take for a hang.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "../reader.h"

class ReadsAhead {
public:
    // Returns false if the node is no read.
    bool begin(const mx::array &node) {
        const offload::Read *read = offload::pending_as<offload::Read>(node);
        if (!read) return false;
        mx::array buffer = offload::new_buffer(read->bytes);
        begun.push_back({node_of(node), buffer, {buffer.data<char>(), read->extents, read->bytes}});
        return true;
    }

    void finish(const std::weak_ptr<void> &wanted) {
        std::optional<mx::array> node = array_of(wanted);
        auto is_it = [&](const Begun &each) { return each.node.lock() == node_of(*node); };
        auto found = node ? std::ranges::find_if(begun, is_it) : begun.end();
        if (found == begun.end()) return;
        without_gil([&] { found->reading.finish(); });
        if (const offload::Read *read = offload::pending_as<offload::Read>(*node)) {
            read->give(*node, found->buffer);
            node->set_status(mx::array::available);
            node->detach();
        }
        begun.erase(found);
    }

    void abandon() { begun.clear(); }

private:
    struct Begun {
        std::weak_ptr<void> node;
        mx::array buffer;
        offload::Reading reading;  // It ends first, and so waits while the buffer is there.
    };

    std::list<Begun> begun;
};
