#include <cuda_runtime.h>

#include <stdexcept>

#include "scalars.h"

namespace example {
namespace {

template <class T>
__global__ void fill_in_kernel(Coefficient<T>* coefficient) {
  fill_in(*coefficient);
}

}  // namespace

template <class T>
void fill_in_on_gpu(Coefficient<T>* coefficient, CUstream_st* stream) {
  fill_in_kernel<<<1, 1, 0, stream>>>(coefficient);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template void fill_in_on_gpu(Coefficient<float>*, CUstream_st*);
template void fill_in_on_gpu(Coefficient<double>*, CUstream_st*);

}  // namespace example
