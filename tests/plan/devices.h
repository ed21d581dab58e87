#pragma once

#include <algorithm>
#include <array>

#include "emulator/emulator.h"

namespace eaves::cuda {

using emulator::kH100;

inline constexpr DeviceInfo kH200 = [] {
  DeviceInfo device = kH100;
  device.bandwidth = 4814;
  // As one card reported them.
  std::ranges::copy(std::array{0, 0, 0, 15, 12, 22, 30, 27, 12, 51, 62, 55, 48, 41, 34, 27, 20},
                    device.stranded);
  return device;
}();

inline constexpr DeviceInfo kA100{.multiprocessors = 108,
                                  .max_shared_bytes = 147 * 1024,
                                  .max_threads = 1024,
                                  .max_cluster = 1,
                                  .architecture = 80,
                                  .bandwidth = 2039};

inline constexpr DeviceInfo kRtx3090{.multiprocessors = 82,
                                     .max_shared_bytes = 83 * 1024,
                                     .max_threads = 1024,
                                     .max_cluster = 1,
                                     .architecture = 80,
                                     .bandwidth = 936};

inline constexpr DeviceInfo kRtx5090{.multiprocessors = 170,
                                     .max_shared_bytes = 83 * 1024,
                                     .max_threads = 1024,
                                     .max_cluster = 8,
                                     .architecture = 120,
                                     .bandwidth = 1792};

/// What holds for every plan is checked on each of these.
inline constexpr std::array kDevices{
    kH100, kH200, kA100, kRtx3090, kRtx5090, emulator::kTinyWithClusters, emulator::kTinyWithoutClusters};

}  // namespace eaves::cuda
