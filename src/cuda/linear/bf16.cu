#include "cuda/linear/kernel.cuh"

namespace eaves::cuda {

template LinearKernels tensor_kernels<bf16>(const Weight&, int);

}  // namespace eaves::cuda
