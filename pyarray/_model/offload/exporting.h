// Exporting a function that reads weights. MLX wants every constant to have its data at once.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "../plan/rewiring.h"
#include "binding.h"

namespace offload {

// An array whose `data()` is a mapping of a spilled copy of the weight, which takes none of MLX's
// memory. Its offset leads far outside its buffer, so it is good only for being written to a file.
inline mx::array mapped(const mx::array &stub) {
    constexpr size_t STEP = 8 << 20;
    const Weight &weight = *weight_of(stub);
    // MLX writes an array's `nbytes` from its first element on, however it lies.
    size_t start = weight.placement.offset, bytes = stub.nbytes();
    Extent copy = Spill::reserve(bytes);
    for (size_t done = 0; done < bytes; done += STEP) {
        std::vector<char> buffer(std::min(STEP, bytes - done));
        read_now(buffer.data(), part_of(weight.tensor->extents, start + done, buffer.size()));
        Spill::write({copy.file, copy.offset + done, buffer.size()}, buffer.data());
    }
    void *memory = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, copy.file->descriptor, copy.offset);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mx::array anchor = new_buffer(1), value(stub.shape(), stub.dtype(), nullptr, {});
    auto unmap = [anchor, copy, memory](mx::allocator::Buffer) { munmap(memory, copy.bytes); };
    int64_t offset = intptr_t(memory) - intptr_t(anchor.data<char>());
    auto &[_, strides, flags, data_size] = weight.placement;
    value.set_data({anchor.buffer(), unmap}, data_size, strides, flags, offset);
    value.set_status(mx::array::available);
    return value;
}

// Copies of the results, in whose graph each weight is a constant. The program's own nodes stay as
// they are. Unless the constants go only `to_file`, they are ordinary arrays.
inline Handles with_constants(const Arrays &results, bool to_file) {
    const Outline outline = outline_of(results);
    const Arrays arrays = *arrays_of(outline, results);
    Handles nodes;
    for (const mx::array *array : arrays) nodes.push_back(*array);
    for (int i : inputs_first(outline)) {
        const Entry &entry = outline.nodes[i];
        const mx::array node = nodes[i];
        auto inputs = outline[entry.inputs], outputs = outline[entry.outputs];
        if (const Weight *weight = weight_of(node); weight && weight->kept()) {
            nodes[i] = on_buffer(node, *weight->kept(), weight->source().start);
        } else if (weight && to_file && node.size()) {
            nodes[i] = mapped(node);
        } else if (weight) {
            nodes[i] = again(node, {}).at(0);
            expose(*weight, nodes[i]);
            nodes[i].set_status(mx::array::available);
            nodes[i].detach();
        } else if (std::vector<int> from(inputs.begin(), inputs.end()); !reads(node, nodes, from)) {
            Handles copies = again(node, handles_at(nodes, from));
            for (size_t k = 0; k < copies.size(); k++)
                nodes[outputs.empty() ? i : outputs[k]] = copies[k];
        }
    }
    Handles found;
    auto root = outline.roots.begin();
    for (const mx::array *each : results)
        found.push_back(is_pending(*each) ? nodes[*root++] : *each);
    return found;
}

}  // namespace offload
