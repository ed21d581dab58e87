#pragma once

// Integer reductions that the hardware does. As with intrinsics.cuh, the tests have a host version.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

/// Adds to a word of shared memory, which may be another block's, and returns what it held.
EAVES_DEVICE std::uint32_t fetch_add(std::uint32_t* shared, std::uint32_t value) {
  return atomicAdd(shared, value);
}

/// The largest of a whole warp's words.
EAVES_DEVICE std::uint32_t max_in_warp(std::uint32_t word) { return __reduce_max_sync(0xFFFFFFFFU, word); }

EAVES_DEVICE int sum_in_warp(int count) { return __reduce_add_sync(0xFFFFFFFFU, count); }

/// A bit for each lane of a whole warp.
EAVES_DEVICE std::uint32_t votes_in_warp(bool vote) { return __ballot_sync(0xFFFFFFFFU, vote); }

/// A barrier of the block that counts the threads that vote.
EAVES_DEVICE int count_in_block(bool vote) { return __syncthreads_count(vote ? 1 : 0); }

}  // namespace eaves::cuda
