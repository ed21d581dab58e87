#include "cuda/matmul_softmax/tensor.cuh"

namespace eaves::cuda {

template BandKernel tensor_band_kernel<bf16>(const MatmulSoftmaxProblem& problem, const DeviceInfo& device);

}  // namespace eaves::cuda
