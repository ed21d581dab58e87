#include "eaves/system.h"

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cuda/backend.h"

namespace eaves {

SystemInfo system_info() {
  return {.version = EAVES_VERSION,
          .instruction_set = std::string(cpu::instruction_set()),
          .threads = cpu::thread_count(),
          .cuda_architectures = cuda::architectures(),
          .gpus = cuda::device_names()};
}

}  // namespace eaves
