// The targets of eaves_tests: cpu, gpu and gpu_graph.

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "eaves/system.h"
#include "support/target.h"

#ifdef EAVES_CUDA
#include "native/gpu.h"
#endif

namespace eaves::test {
namespace {

class Cpu : public Target {
 public:
  Cpu() : Target({.device = Device::cpu()}) {}

  /// The bytes end where a page that cannot be touched begins.
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    const auto page = static_cast<std::size_t>(getpagesize());
    const std::size_t usable = (bytes + page - 1) / page * page;
    void* mapping = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    std::byte* end = static_cast<std::byte*>(mapping) + usable;
    mprotect(end, page, PROT_NONE);
    return {end - bytes, [=](std::byte*) { munmap(mapping, usable + page); }};
  }

  void run(const Work& work, bool other_way) override {
    omp_set_num_threads(other_way ? 1 : 3);
    work({});
  }
};

}  // namespace

std::unique_ptr<Target> make_target(std::string_view name) {
  if (name == "cpu") {
    const char* wanted = std::getenv("EAVES_ISA");
    if (wanted != nullptr && system_info().instruction_set != wanted) return nullptr;
    return std::make_unique<Cpu>();
  }
  if (name != "gpu" && name != "gpu_graph")
    throw std::invalid_argument("the targets are cpu, gpu and gpu_graph");
#ifdef EAVES_CUDA
  if (!system_info().gpus.empty()) return std::make_unique<Gpu>(name == "gpu_graph");
#endif
  return nullptr;
}

}  // namespace eaves::test
