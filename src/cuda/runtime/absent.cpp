// The CUDA back end of a build without CUDA: no Queue can be made, so no `run` is ever reached.

#include "cuda/backend.h"
#include "eaves/error.h"

namespace eaves::cuda {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("this build of eaves has no CUDA back end: rebuild it with nvcc on PATH");
}

}  // namespace

std::string architectures() { return {}; }
std::vector<std::string> device_names() { return {}; }

Queue::Queue(Device, const Context&) { refuse(); }
Queue::~Queue() = default;

#define EAVES_REFUSE(Problem) \
  void run(const Problem&, const Queue&) { refuse(); }
EAVES_PROBLEMS(EAVES_REFUSE)

}  // namespace eaves::cuda
