// What a read leaves behind if it fails on a stream. MLX marks all that follows as evaluated, so
// those results are made stubs of the file that failed, and each later use raises.
//
// Python raises the first error. One that is thrown on a stream can make MLX lose count of its
// tasks, and then wait for ever the next time that memory is over its limit.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "derived.h"

namespace offload {

// The arrays that the program holds, and that one evaluation computes from its reads.
class Results : public std::enable_shared_from_this<Results> {
public:
    OnFailure on_failure() {
        return [self = shared_from_this()](std::shared_ptr<File> file, const char *message) {
            std::lock_guard lock(mutex);
            failed.emplace_back(self, std::move(file));
            latest = {latest.first + 1, message};
        };
    }

    // Call this once the graph has its reads.
    void find(const Outline &outline, const Arrays &arrays) {
        const Derived derived(outline);
        std::vector<bool> follows(arrays.size());
        for (int i : derived.order) {
            const Entry &node = outline.nodes[i];
            follows[i] = node.operation && node.operation->traits.reads != Reads::nothing;
            for (int64_t input : outline[node.inputs]) follows[i] = follows[i] || follows[input];
            if (follows[i] && derived.is_held(i)) nodes.push_back(node_of(*arrays[i]));
        }
    }

    // How many reads have failed, and the message of the last.
    static std::pair<int64_t, std::string> failures() {
        std::lock_guard lock(mutex);
        return latest;
    }

    static void withdraw_failed() {
        std::unique_lock lock(mutex);
        auto found = std::exchange(failed, {});
        lock.unlock();
        for (auto &[results, file] : found) results->withdraw(file);
    }

private:
    using Failure = std::pair<std::shared_ptr<Results>, std::shared_ptr<File>>;

    static inline auto &mutex = *new std::mutex;
    static inline auto &failed = *new std::vector<Failure>;
    static inline auto &latest = *new std::pair<int64_t, std::string>;
    std::vector<std::weak_ptr<void>> nodes;

    // An array keeps its buffer, so that no view of it dangles.
    void withdraw(const std::shared_ptr<File> &file) {
        for (const std::weak_ptr<void> &each : std::exchange(nodes, {})) {
            std::optional<mx::array> array = array_of(each);
            for (mx::array &output : array ? array->outputs() : std::vector<mx::array>()) {
                output.set_siblings({}, 0);
                output.set_status(mx::array::unscheduled);
                output.attach_event({});
                make_stub(output, Weight::in_files({{file, 0, output.nbytes()}}, output));
            }
        }
    }
};

}  // namespace offload
