// What differs between devices, apart from their kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <string>

constexpr int64_t NEVER = std::numeric_limits<int64_t>::max();

// Not through MLX's `config::get`, which would make the default given here MLX's own.
inline int64_t from_environment(const char *name, int otherwise) {
    const char *setting = std::getenv(name);
    return setting ? std::atoi(setting) : otherwise;
}

// MLX has one allocator. Where there is a GPU, operations on the CPU use the GPU's too.
struct Allocator {
    int64_t page;         // A buffer that is larger than this is rounded up to a multiple of it.
    int64_t cache_slack;  // A buffer from MLX's cache is less than this much too large.
};

constexpr Allocator CPU_ALLOCATOR = {1, 2 * 4096}, GPU_ALLOCATOR = {16384, 2 * 16384};

struct Backend {
    int64_t dispatches_in_task, elements_in_task;
    int dispatches_to_release;  // The CPU lets go of an operation's buffers in one more.
};

constexpr Backend CPU = {10, NEVER, 1};

// A task is a command buffer on Metal, and a graph on CUDA.
struct Gpu : Backend {
    bool is_cuda;
    int generation = 0;  // 13 is an M1, and 90 an H100.
    char chip;           // Of Apple's: `s` is a Max, and `d` an Ultra.
    int64_t largest_buffer, working_set;

    // A task is committed once it is past either.
    struct Limits {
        int dispatches, mebi_elements;
    };

    // MLX calls an architecture "applegpu_g13s", or "sm_90".
    Gpu(const std::string &architecture, int64_t largest_buffer, int64_t working_set)
        : Backend{},
          is_cuda(architecture.starts_with("sm_")),
          chip(architecture.empty() ? 'g' : architecture.back()),
          largest_buffer(largest_buffer),
          working_set(working_set) {
        size_t number = architecture.find_first_of("0123456789");
        if (number != std::string::npos) generation = std::atoi(&architecture[number]);
        auto [dispatches, elements] = usual_limits();
        dispatches_in_task = from_environment("MLX_MAX_OPS_PER_BUFFER", dispatches) + 1;
        elements_in_task = (from_environment("MLX_MAX_MB_PER_BUFFER", elements) + 1) * (1 << 20);
    }

    // As in device.cpp of mlx/backend/metal and mlx/backend/cuda.
    Limits usual_limits() const {
        if (!is_cuda) return is_large() ? Limits{50, 50} : Limits{chip == 'p' ? 20 : 40, 40};
        if (generation == 90 || generation == 100 || generation == 120) return {100, 1000};
        return {20, generation == 80 ? 400 : generation == 121 ? 25 : 100};
    }

    bool is_large() const { return chip == 's' || chip == 'd'; }
    bool has_neural_accelerators() const { return !is_cuda && generation >= 17; }  // From M5 on.
};
