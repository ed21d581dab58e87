#pragma once

#include <string>
#include <vector>

namespace eaves {

/// What this build can do on this machine.
struct SystemInfo {
  std::string version;
  /// The vector instructions that the CPU kernels use here, such as "avx2".
  std::string instruction_set;
  /// The threads that a large CPU call uses. OpenMP's settings decide it.
  int threads = 1;
  /// The GPU architectures compiled in, such as "90"; empty in a build without CUDA.
  std::string cuda_architectures;
  /// The names of the GPUs, by device index; empty without CUDA or without a driver.
  std::vector<std::string> gpus;
};

SystemInfo system_info();

}  // namespace eaves
