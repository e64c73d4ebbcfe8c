// A table from addresses to indices, with open addressing. Reading a graph looks up most of its
// nodes, and `std::unordered_map` would allocate for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

class AddressTable {
public:
    // The index that the address has. It gets this one if it had none.
    int find_or_add(const void *address, int index) {
        if (2 * used >= slots.size()) grow();
        Slot &slot = slot_for(address);
        if (!slot.address) {
            slot = {address, index};
            used++;
        }
        return slot.index;
    }

private:
    struct Slot {
        const void *address = nullptr;
        int index = 0;
    };

    std::vector<Slot> slots;
    size_t used = 0;

    Slot &slot_for(const void *address) {
        size_t mask = slots.size() - 1;
        size_t i = reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 32 & mask;
        while (slots[i].address && slots[i].address != address) i = (i + 1) & mask;
        return slots[i];
    }

    void grow() {
        size_t size = slots.empty() ? 64 : 4 * slots.size();
        for (Slot slot : std::exchange(slots, std::vector<Slot>(size))) {
            if (slot.address) slot_for(slot.address) = slot;
        }
    }
};
