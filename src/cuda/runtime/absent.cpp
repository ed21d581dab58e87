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

void run(const MoveProblem&, const Queue&) { refuse(); }
void run(const ConcatProblem&, const Queue&) { refuse(); }
void run(const MapProblem&, const Queue&) { refuse(); }
void run(const MatvecProblem&, const Queue&) { refuse(); }
void run(const DotProblem&, const Queue&) { refuse(); }
void run(const Nrm2Problem&, const Queue&) { refuse(); }
void run(const SoftmaxProblem&, const Queue&) { refuse(); }
void run(const SoftmaxBackwardProblem&, const Queue&) { refuse(); }
void run(const SoftmaxPartialsProblem&, const Queue&) { refuse(); }
void run(const SoftmaxFinalizeProblem&, const Queue&) { refuse(); }
void run(const SoftmaxApplyProblem&, const Queue&) { refuse(); }
void run(const SoftmaxGroupedProblem&, const Queue&) { refuse(); }
void run(const MatmulSoftmaxProblem&, const Queue&) { refuse(); }
void run(const MergeProblem&, const Queue&) { refuse(); }
void run(const RopeProblem&, const Queue&) { refuse(); }
void run(const RopeTableProblem&, const Queue&) { refuse(); }
void run(const AppendProblem&, const Queue&) { refuse(); }
void run(const RmsNormProblem&, const Queue&) { refuse(); }
void run(const DecodeAttentionProblem&, const Queue&) { refuse(); }

}  // namespace eaves::cuda
