// The files that weights lie in: those that the program loaded, and the one that computed weights
// are spilled to. Any thread may read them.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "../calls.h"
#include "mlx/threadpool.h"

namespace offload {

inline std::atomic<int64_t> read_bytes, spilled_bytes;

// It is held open, so deleting or renaming it, or renaming another over it, does no harm.
class File {
public:
    const int descriptor;

    File(int descriptor, std::string name, bool is_spill = false)
        : descriptor(descriptor), name(std::move(name)), is_spill(is_spill), first(version()) {}
    File(const File &) = delete;
    ~File() { close(descriptor); }

    // Call `check` afterwards: the bytes count only if that passes.
    void read(char *to, size_t offset, size_t bytes) {
        read_bytes += bytes;
        while (bytes) {
            ssize_t got = pread(descriptor, to, bytes, offset);
            if (got < 0 && errno == EINTR) continue;
            if (got <= 0) return fail(got ? errno : CHANGED);
            to += got, offset += got, bytes -= got;
        }
    }

    bool has_failed() const { return failure; }

    // Once this has thrown, it always does.
    void check() {
        if (!is_spill && version() != first) fail(CHANGED);
        if (!failure) return;
        std::string cause = failure != CHANGED ? std::strerror(failure)
                                               : "it has been written to since it was loaded";
        throw WeightError("Cannot read offloaded weights from " + name + ": " + cause +
                          ". Load them again. To replace a file that is in use, write a new one "
                          "and rename it over the old.");
    }

private:
    static constexpr int CHANGED = -1;
    using Version = std::pair<int64_t, int64_t>;  // Its size, and when it was last written to.

    const std::string name;
    const bool is_spill;
    const Version first;
    std::atomic<int> failure = 0;  // An `errno`, or `CHANGED`.

    void fail(int cause) {
        int none = 0;
        failure.compare_exchange_strong(none, cause);
    }

    Version version() const {
        struct stat facts = {};
        fstat(descriptor, &facts);
#ifdef __APPLE__
        timespec written = facts.st_mtimespec;
#else
        timespec written = facts.st_mtim;
#endif
        return {facts.st_size, int64_t(written.tv_sec) * 1'000'000'000 + written.tv_nsec};
    }
};

// A run of bytes in a file.
struct Extent {
    std::shared_ptr<File> file;
    size_t offset, bytes;
};
using Extents = std::vector<Extent>;

// Appends the extents of `bytes` bytes of `whole`, from `start` on.
inline void append_part(Extents &part, const Extents &whole, size_t start, size_t bytes) {
    for (auto each = whole.begin(); bytes && each != whole.end(); ++each) {
        size_t skipped = std::min(start, each->bytes);
        size_t taken = std::min(bytes, each->bytes - skipped), offset = each->offset + skipped;
        start -= skipped, bytes -= taken;
        Extent *last = part.empty() ? nullptr : &part.back();
        if (last && last->file == each->file && last->offset + last->bytes == offset) {
            last->bytes += taken;
        } else if (taken) {
            part.push_back({each->file, offset, taken});
        }
    }
}

inline Extents part_of(const Extents &whole, size_t start, size_t bytes) {
    Extents part;
    append_part(part, whole, start, bytes);
    return part;
}

inline void check_files(const Extents &extents) {
    for (size_t i = 0; i < extents.size(); i++) {
        if (!i || extents[i].file != extents[i - 1].file) extents[i].file->check();
    }
}

inline void read_now(char *to, const Extents &extents) {
    for (const Extent &each : extents) {
        each.file->read(to, each.offset, each.bytes);
        to += each.bytes;
    }
    check_files(extents);
}

// A read that goes on in the background, on several threads if it is large. Its end waits for them.
class Reading {
public:
    // From the page cache, a smaller read takes less time than waking a thread for it.
    static constexpr size_t LEAST_IN_A_TASK = 512 << 10;

    Reading(char *to, const Extents &extents, size_t bytes, size_t least = LEAST_IN_A_TASK) {
        size_t each = std::clamp((bytes + THREADS - 1) / THREADS, least, MOST_IN_A_TASK);
        for (size_t start = 0; start < bytes; start += each) {
            Extents part = part_of(extents, start, std::min(each, bytes - start));
            // A finished task is destroyed late, and must not hold a file open until then.
            auto task = [to = to + start, part]() mutable {
                read_now(to, std::exchange(part, {}));
            };
            tasks.push_back(pool().enqueue(std::move(task)));
        }
    }
    Reading(Reading &&) = default;
    ~Reading() { wait(); }

    // Throws if any of it failed.
    void finish() {
        wait();
        for (std::future<void> &task : std::exchange(tasks, {})) task.get();
    }

private:
    static constexpr size_t THREADS = 8, MOST_IN_A_TASK = 16 << 20;

    std::vector<std::future<void>> tasks;
    pid_t process = getpid();

    // A forked child has none of its parent's threads.
    void wait() {
        for (size_t i = 0; i < tasks.size() && process == getpid(); i++) tasks[i].wait();
    }

    static ThreadPool &pool() {
        static std::mutex &mutex = *new std::mutex;
        static ThreadPool *threads;
        static pid_t owner;
        std::lock_guard lock(mutex);
        if (std::exchange(owner, getpid()) != getpid()) threads = new ThreadPool(THREADS);
        return *threads;
    }
};

// Reads and waits. Small extents are read on this thread, until one proves to come from the disk.
// The rest then go to it together.
inline void read_soonest(char *to, const Extents &extents, size_t bytes) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds FROM_DISK(80);
    size_t done = 0;
    for (size_t i = 0; i < extents.size() && bytes <= Reading::LEAST_IN_A_TASK; i++) {
        Clock::time_point start = Clock::now();
        extents[i].file->read(to + done, extents[i].offset, extents[i].bytes);
        done += extents[i].bytes;
        if (Clock::now() - start > FROM_DISK) break;
    }
    Reading(to + done, part_of(extents, done, bytes - done), bytes - done, 1).finish();
    check_files(extents);
}

}  // namespace offload
