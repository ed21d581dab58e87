#pragma once

#include <string>
#include <vector>

#include "eaves/device.h"
#include "problem/list.h"

namespace eaves::cuda {

struct DeviceInfo;

/// The architectures compiled in; empty in a build without CUDA.
std::string architectures();
/// Empty where there is no driver.
std::vector<std::string> device_names();

/// Where one call's work goes. The device is the current one for as long as this lives.
class Queue {
 public:
  Queue(Device device, const Context& context);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const DeviceInfo& info() const { return *info_; }

 private:
  Device device_;
  Context context_;
  const DeviceInfo* info_ = nullptr;
  int previous_device_ = 0;
};

void run(const MoveProblem& problem, const Queue& queue);
void run(const ConcatProblem& problem, const Queue& queue);
void run(const MapProblem& problem, const Queue& queue);
void run(const MatvecProblem& problem, const Queue& queue);
void run(const DotProblem& problem, const Queue& queue);
void run(const Nrm2Problem& problem, const Queue& queue);
void run(const SoftmaxProblem& problem, const Queue& queue);
void run(const SoftmaxBackwardProblem& problem, const Queue& queue);
void run(const SoftmaxPartialsProblem& problem, const Queue& queue);
void run(const SoftmaxFinalizeProblem& problem, const Queue& queue);
void run(const SoftmaxApplyProblem& problem, const Queue& queue);
void run(const SoftmaxGroupedProblem& problem, const Queue& queue);
void run(const MatmulSoftmaxProblem& problem, const Queue& queue);
void run(const MergeProblem& problem, const Queue& queue);
void run(const RopeProblem& problem, const Queue& queue);
void run(const RopeTableProblem& problem, const Queue& queue);
void run(const AppendProblem& problem, const Queue& queue);
void run(const RmsNormProblem& problem, const Queue& queue);
void run(const DecodeAttentionProblem& problem, const Queue& queue);

}  // namespace eaves::cuda
