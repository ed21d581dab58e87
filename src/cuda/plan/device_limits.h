#pragma once

#include "cuda/plan/device_info.h"

namespace eaves::cuda {

/// Left for the kernels' static shared memory.
inline constexpr int kStaticSharedBytes = 16 * 1024;

/// `device`, as plans should see it under EAVES_GPU_MULTIPROCESSORS and EAVES_GPU_SHARED_KB.
DeviceInfo limited_by_environment(DeviceInfo device);

}  // namespace eaves::cuda
