#pragma once

// What only nvcc can compile. The tests put a host version of this header first on the include path,
// and so run the same kernels with no GPU.

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/runtime/runtime.h"
#include "eaves/dtype.h"

#define EAVES_DEVICE __device__ __forceinline__

namespace eaves::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArchitecture = kHopper;
#endif

template <class Args>
void launch(void (*kernel)(Args), const Grid& grid, const Queue& queue, const Args& args) {
  launch_kernel(reinterpret_cast<const void*>(kernel), grid, queue, &args);
}

/// Kernels start before the one ahead of them has ended: each calls this before it touches global memory.
EAVES_DEVICE void begin_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel take its place on the multiprocessors, where it waits in begin_kernel(). Short kernels
/// call this before their own wait, so that a product after several of them can already prefetch its weight.
EAVES_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// An integer or address that is worked out here, in a way that the optimiser cannot see. It would leave until
/// after a wait what could come before, work out at every step what it could keep, and keep what then spills.
template <class T>
EAVES_DEVICE T opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

/// An address in global memory, so many steps of so many bytes on. The optimiser would keep each such product
/// in two registers.
template <class T>
EAVES_DEVICE T* stepped(T* global, int steps, int bytes) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(steps), "r"(bytes), "l"(global));
  __builtin_assume(__isGlobal(result));
  return result;
}

/// Keeps the loads that made a value which nothing needs. An empty asm would not, as ptxas never sees it.
EAVES_DEVICE void keep_loads(std::uint32_t value) {
  if (value == 0x9E3779B9) __nanosleep(0);
}

/// L2 is coherent, so this alone is safe before begin_kernel().
EAVES_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The same for a span of aligned 16-byte packs. Before sm_90 it does nothing.
EAVES_DEVICE void prefetch_packs_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// The Grid's shared_bytes, aligned to 128. Only this shared memory can be reached across a cluster.
EAVES_DEVICE std::byte* dynamic_shared() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

/// A place in shared memory, as instructions name it.
EAVES_DEVICE std::uint32_t address_of(const void* shared) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
}

/// 16 aligned bytes that will not be read again, kept out of L1.
EAVES_DEVICE std::array<std::uint32_t, 4> load_words_once(const void* address) {
  std::array<std::uint32_t, 4> words;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
  return words;
}

/// One 16-byte store, where the optimiser would split it to share code with a narrower path.
EAVES_DEVICE void store_global(void* address, const std::uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

/// store_global() with no branch, which would keep the compiler from mixing the code on either side.
EAVES_DEVICE void store_global_if(bool wanted, void* address, const std::uint32_t (&words)[4]) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"l"(address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(static_cast<int>(wanted))
      : "memory");
}

EAVES_DEVICE void store_global_if(bool wanted, void* address, const std::uint32_t (&words)[2]) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p st.global.v2.b32 [%0], {%1, %2};\n}" ::"l"(address),
               "r"(words[0]), "r"(words[1]), "r"(static_cast<int>(wanted))
               : "memory");
}

EAVES_DEVICE void store_shared_if(bool wanted, void* address, const std::uint32_t (&words)[4]) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.shared.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"r"(
                   address_of(address)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(static_cast<int>(wanted))
               : "memory");
}

/// Starts a copy of 16 aligned bytes.
EAVES_DEVICE void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(shared)), "l"(global) : "memory");
}

/// Closes a group of this thread's copies.
EAVES_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the latest `Pending` groups of this thread.
template <int Pending = 0>
EAVES_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// __syncthreads() for warps that meet from different places in the code.
EAVES_DEVICE void sync_block_unaligned() { asm volatile("barrier.sync 0;" ::: "memory"); }

/// The first half of a cluster's barrier. It orders no memory: it tells that this block is running.
EAVES_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

EAVES_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

EAVES_DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

/// cluster_sync() for so many blocks of a cooperative grid, a power of two. Their counter starts at zero.
EAVES_DEVICE void cooperative_sync(std::uint32_t* arrivals, int blocks) {
  __syncthreads();
  if (threadIdx.x == 0) {
    std::uint32_t seen;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(seen) : "l"(arrivals) : "memory");
    const std::uint32_t round = seen++ & -blocks;
    while ((seen & -blocks) == round)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
  }
  __syncthreads();
}

/// The same place in the dynamic shared memory of another block of the cluster.
template <class T>
EAVES_DEVICE T* in_cluster_block(T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
#else
  return shared;
#endif
}

/// Within 2 ulp; results below 2^-126 become zero.
EAVES_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// NaN if either is.
EAVES_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace eaves::cuda
