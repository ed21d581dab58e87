#include "cuda/matmul_softmax/warp.cuh"

namespace eaves::cuda {

template BandKernel warp_band_kernel<f16>(const MatmulSoftmaxProblem& problem, const DeviceInfo& device);

}  // namespace eaves::cuda
