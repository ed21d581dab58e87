#pragma once

#include <array>

#include "emulator/emulator.h"

namespace eaves::cuda {

using emulator::kH100;

inline constexpr DeviceInfo kA100{.multiprocessors = 108,
                                  .max_shared_bytes = 147 * 1024,
                                  .max_threads = 1024,
                                  .max_cluster = 1,
                                  .dependent_launch = false,
                                  .bandwidth = 2039};

/// What holds for every plan is checked on each of these.
inline constexpr std::array kDevices{kH100, kA100, emulator::kTinyWithClusters, emulator::kTinyWithoutClusters};

}  // namespace eaves::cuda
