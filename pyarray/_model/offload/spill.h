// Spilling: writing a computed weight to a temporary file, so that it too can be read again. The
// file has no name, so it is gone when the process ends in any way. Call these with the GIL.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "files.h"

namespace offload {

// Python sets this.
inline std::string &spill_folder = *new std::string;

// A part of the spill file. It is given back to the disk once no extent refers to it.
class Spill {
public:
    static Extent reserve(size_t bytes) {
        auto spill = std::make_shared<Spill>(bytes);
        return {{spill, spill->file.get()}, spill->offset, bytes};
    }

    static void write(const Extent &extent, const char *from) {
        for (size_t done = 0; done < extent.bytes;) {
            size_t bytes = std::min(extent.bytes - done, MOST_IN_A_WRITE);
            ssize_t put = pwrite(extent.file->descriptor, from + done, bytes, extent.offset + done);
            if (put < 0 && errno != EINTR) refuse();
            done += std::max<ssize_t>(put, 0);
        }
        spilled_bytes += extent.bytes;
    }

    explicit Spill(size_t wanted) : bytes((wanted + BLOCK - 1) / BLOCK * BLOCK) {
        static auto &latest = *new std::weak_ptr<File>;
        static int forks_at_latest;
        static size_t end;
        if (!(file = latest.lock()) || forks_at_latest != forks()) {
            latest = file = new_file();
            forks_at_latest = forks(), end = 0;
        }
        offset = end;
        end += bytes;
    }

    // After a fork two processes read the file, so it is given back only when both have closed it.
    ~Spill() {
        if (forks_at_start != forks()) return;
#ifdef __APPLE__
        fpunchhole_t hole = {0, 0, off_t(offset), off_t(bytes)};
        fcntl(file->descriptor, F_PUNCHHOLE, &hole);
#else
        fallocate(file->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
#endif
    }

private:
    // Holes and mappings begin at a multiple of the disk's block and the memory's page.
    static constexpr size_t BLOCK = 64 << 10, MOST_IN_A_WRITE = 1 << 30;

    std::shared_ptr<File> file;
    size_t offset = 0, bytes;
    int forks_at_start = forks();

    static int forks() {
        static std::atomic<int> count;
        [[maybe_unused]] static int once = pthread_atfork([] { count++; }, nullptr, nullptr);
        return count;
    }

    static std::shared_ptr<File> new_file() {
        std::string name = spill_folder + "/pyarray-XXXXXX";
        int descriptor = mkostemp(name.data(), O_CLOEXEC);  // Only this user may read it.
        if (descriptor < 0) refuse();
        unlink(name.c_str());
        return std::make_shared<File>(descriptor, "a temporary file in " + spill_folder, true);
    }

    [[noreturn]] static void refuse() {
        std::string cause = std::strerror(errno);
        throw WeightError("Cannot spill a computed weight to " + spill_folder + ": " + cause +
                          ". It stays in memory. Make room on that disk, set TMPDIR to a folder on "
                          "another, or raise the budget.");
    }
};

}  // namespace offload
