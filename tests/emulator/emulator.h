#pragma once

#include <functional>

#include "cuda/backend.h"
#include "cuda/plan/device_info.h"

namespace eaves::emulator {

/// Small enough that short inputs reach the plans for long ones.
inline constexpr cuda::DeviceInfo kTinyWithClusters{.multiprocessors = 2,
                                                    .max_shared_bytes = 211 * 1024,
                                                    .max_threads = 64,
                                                    .max_cluster = 4,
                                                    .architecture = 90,
                                                    .bandwidth = 80,
                                                    .runs_sm_90a = true};
/// With the least shared memory of any supported GPU.
inline constexpr cuda::DeviceInfo kTinyWithoutClusters{.multiprocessors = 3,
                                                       .max_shared_bytes = 83 * 1024,
                                                       .max_threads = 64,
                                                       .max_cluster = 1,
                                                       .architecture = 80,
                                                       .bandwidth = 50};
inline constexpr cuda::DeviceInfo kH100{.multiprocessors = 132,
                                        .max_shared_bytes = 211 * 1024,
                                        .max_threads = 1024,
                                        .max_cluster = 16,
                                        .architecture = 90,
                                        .bandwidth = 3352,
                                        .runs_sm_90a = true};

/// Sets what cuda:0 is from now on. Its memory is the host's.
void set_device(const cuda::DeviceInfo& info);

/// Sets the order in which later launches run their blocks, warps and lanes. A race shows in one of the two.
void set_reversed(bool reversed);

/// Checks the grid as the driver would, and runs `kernel` once for each of its threads.
void launch(const cuda::Grid& grid, const cuda::Queue& queue, const std::function<void()>& kernel);

}  // namespace eaves::emulator
