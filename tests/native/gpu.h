#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "support/target.h"

namespace eaves::test {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using Stream = std::shared_ptr<CUstream_st>;
using Graph = std::shared_ptr<CUgraphExec_st>;

/// It does not wait for the default stream, so that work which strays there shows.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

/// The strictest capture mode, in which any synchronising call is an error.
inline Graph capture(const Work& work, cudaStream_t stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudaGraph_t graph = nullptr;
  try {
    work({.stream = stream});
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph));
  return {executable, cudaGraphExecDestroy};
}

class Gpu : public Target {
 public:
  explicit Gpu(bool captured) : Target({.device = Device::cuda()}), captured_(captured) {}

  std::shared_ptr<std::byte> allocate(std::size_t bytes) final { return device_memory(bytes); }

  void transfer(void* to, const void* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  void run(const Work& work, bool /*other_way*/) override {
    Graph graph;
    if (captured_) {
      graph = capture(work, stream_.get());
      check(cudaGraphLaunch(graph.get(), stream_.get()));
    } else {
      work({.stream = stream_.get()});
    }
    check(cudaStreamSynchronize(stream_.get()));
  }

 private:
  static std::shared_ptr<std::byte> device_memory(std::size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return {static_cast<std::byte*>(memory), cudaFree};
  }

  bool captured_;
  Stream stream_ = make_stream();
  /// Keeps the driver from unmapping the block that it carves small arrays from, after every case.
  std::shared_ptr<std::byte> anchor_ = device_memory(1);
};

}  // namespace eaves::test
