// Everything that calls the CUDA runtime.

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>
#include <new>
#include <string>

#include "cuda/backend.h"
#include "cuda/plan/device_limits.h"
#include "cuda/runtime/runtime.h"
#include "eaves/error.h"

namespace eaves::cuda {
namespace {

constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
constexpr int kPortableCluster = 8;
constexpr int kMaxThreads = 1024;

/// Its attributes tell which of the compiled architectures the driver chose for a device.
__global__ void probe() {}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw DeviceError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

/// The runtime's codes have the driver's values.
void check(CUresult status, const char* action) { check(static_cast<cudaError_t>(status), action); }

/// The driver is not linked, as a machine with no GPU need not have it. The runtime has loaded it by now.
template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the device");
  return value;
}

int capability(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

/// One-off set-up is illegal during graph capture, unless the thread relaxes its capture mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow large clusters");
}

void allow_shared_bytes(const void* kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  return cluster;
}

/// For blocks that each fill a multiprocessor. Clusters are smaller on a partitioned GPU.
void describe_clusters(DeviceInfo& info) {
  const auto* kernel = reinterpret_cast<const void*>(probe);
  allow_large_clusters(kernel);
  allow_shared_bytes(kernel, info.max_shared_bytes);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kLargestCluster);
  config.blockDim = dim3(kMaxThreads);
  config.dynamicSmemBytes = info.max_shared_bytes;
  int largest = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, &config), "describe the device");
  info.max_cluster = static_cast<int>(std::bit_floor<unsigned>(std::clamp(largest, 1, kLargestCluster)));
  for (int blocks = 2; blocks <= info.max_cluster; ++blocks) {
    cudaLaunchAttribute cluster = cluster_of(blocks);
    config.gridDim = dim3(blocks);
    config.attrs = &cluster;
    config.numAttrs = 1;
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "describe the device");
    info.stranded[blocks] = static_cast<std::uint8_t>(std::max(0, info.multiprocessors - clusters * blocks));
  }
}

DeviceInfo describe(int device) {
  const RelaxedCapture relaxed;
  cudaFuncAttributes built{};
  const cudaError_t status = cudaFuncGetAttributes(&built, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string needed = std::to_string(capability(device));
    throw DeviceError("this build of eaves covers the GPU architectures " + architectures() +
                      ", but the device is sm_" + needed + ": rebuild with CUDAARCHS=" + needed +
                      " in the environment (80 is the oldest that works)");
  }
  check(status, "load the kernels");
  const bool hopper = built.ptxVersion >= kHopper;
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - kStaticSharedBytes;
  const std::int64_t kilohertz = attribute(cudaDevAttrMemoryClockRate, device);
  const int bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  DeviceInfo info{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
                  .max_shared_bytes = shared_bytes,
                  .max_threads = kMaxThreads,
                  .max_cluster = 1,
                  .architecture = built.ptxVersion,
                  .bandwidth = static_cast<int>(2 * kilohertz * bus_bytes / 1000000),
                  .runs_sm_90a = hopper && capability(device) == kHopper};
  if (hopper && attribute(cudaDevAttrClusterLaunch, device) != 0) describe_clusters(info);
  return info;
}

cudaMemPool_t make_pool(int device) {
  const RelaxedCapture relaxed;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "create a pool for scratch memory");
  // Otherwise every synchronisation hands the memory back to the driver.
  std::uint64_t kept_bytes = 256 << 20;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "set up the scratch pool");
  return pool;
}

struct DeviceState {
  std::once_flag described;
  std::once_flag pooled;
  std::once_flag retained;
  CUcontext context = nullptr;
  DeviceInfo info{};
  cudaMemPool_t pool = nullptr;
};

DeviceState& state_of(Device device) {
  static std::vector<DeviceState> states([] {
    int count = 0;
    check(cudaGetDeviceCount(&count), "find a GPU");
    return count;
  }());
  if (device.index < 0 || device.index >= std::ssize(states)) {
    throw DeviceError("there is no device cuda:" + std::to_string(device.index) + " among the " +
                      std::to_string(states.size()) + " found");
  }
  return states[device.index];
}

/// cudaSetDevice() makes a context, so putting a new thread back on its default of GPU 0 would take memory
/// there. The driver's stack of contexts can return to having none.
struct ContextStack {
  decltype(cuCtxGetDevice)* top_device = from_driver<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
  decltype(cuCtxPushCurrent)* push = from_driver<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(cuCtxPopCurrent)* pop = from_driver<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
};

const ContextStack& contexts() {
  static const ContextStack stack;
  return stack;
}

}  // namespace

std::string architectures() { return EAVES_ARCHITECTURES; }

std::vector<std::string> device_names() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) cudaGetLastError();
  std::vector<std::string> names;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "describe the device");
    names.emplace_back(properties.name);
  }
  return names;
}

Queue::Queue(Device device, const Context& context) : device_(device), context_(context) {
  DeviceState& state = state_of(device);
  if (contexts().top_device(&previous_device_) != CUDA_SUCCESS) previous_device_ = -1;
  if (previous_device_ != device.index) {
    std::call_once(state.retained, [&] {
      const auto retain = from_driver<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
      check(retain(&state.context, device.index), "select the device");
    });
    check(contexts().push(state.context), "select the device");
  }
  try {
    std::call_once(state.described, [&] { state.info = limited_by_environment(describe(device.index)); });
  } catch (...) {
    if (previous_device_ != device.index) contexts().pop(nullptr);
    throw;
  }
  info_ = &state.info;
}

Queue::~Queue() {
  if (previous_device_ != device_.index) contexts().pop(nullptr);
}

void launch_kernel(const void* kernel, const Grid& grid, const Queue& queue, const void* args) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw DeviceError("the work needs " + std::to_string(grid.blocks) + " blocks, more than one launch holds");
  }
  if (grid.shared_bytes > kSharedBytesWithoutOptIn - kStaticSharedBytes) {
    allow_shared_bytes(kernel, queue.info().max_shared_bytes);
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                            .stream = queue.context().stream,
                            .attrs = attributes,
                            .numAttrs = 0};
  if (queue.info().has_hopper_features()) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cooperative) {
    cudaLaunchAttribute& at_once = attributes[config.numAttrs++];
    at_once.id = cudaLaunchAttributeCooperative;
    at_once.val.cooperative = 1;
  } else if (grid.cluster > 1) {
    if (grid.cluster > kPortableCluster) allow_large_clusters(kernel);
    attributes[config.numAttrs++] = cluster_of(grid.cluster);
  }
  void* parameters[] = {const_cast<void*>(args)};
  check(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel");
}

Scratch::Scratch(const Queue& queue, std::size_t bytes) : queue_(queue) {
  if (bytes == 0) return;
  const Context& context = queue.context();
  if (context.allocator != nullptr) {
    memory_ = context.allocator->allocate(bytes, queue.device(), context.stream);
    if (memory_ == nullptr) throw std::bad_alloc();
    return;
  }
  DeviceState& state = state_of(queue.device());
  std::call_once(state.pooled, [&] { state.pool = make_pool(queue.device().index); });
  check(cudaMallocFromPoolAsync(&memory_, bytes, state.pool, context.stream), "allocate scratch memory");
}

void Scratch::clear(std::size_t bytes) const {
  check(cudaMemsetAsync(memory_, 0, bytes, queue_.context().stream), "clear scratch memory");
}

Scratch::~Scratch() {
  if (memory_ == nullptr) return;
  const Context& context = queue_.context();
  if (context.allocator != nullptr) {
    context.allocator->deallocate(memory_, queue_.device(), context.stream);
  } else {
    cudaFreeAsync(memory_, context.stream);
  }
}

}  // namespace eaves::cuda
