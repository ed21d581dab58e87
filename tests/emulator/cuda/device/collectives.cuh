#pragma once

// Stands in for src/cuda/device/collectives.cuh, which says what each function means.

#include <map>

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

inline std::uint32_t fetch_add(std::uint32_t* shared, std::uint32_t value) {
  return std::exchange(*shared, *shared + value);
}

inline std::uint32_t max_in_warp(std::uint32_t word) {
  const auto words = emulator::exchange(word);
  for (int lane = 0; lane < emulator::kLanes; ++lane) word = std::max(word, words[lane]);
  return word;
}

inline int sum_in_warp(int count) {
  const auto counts = emulator::exchange(count);
  int sum = 0;
  for (int lane = 0; lane < emulator::kLanes; ++lane) sum += counts[lane];
  return sum;
}

inline std::uint32_t votes_in_warp(bool vote) {
  const auto votes = emulator::exchange(vote ? 1U : 0U);
  std::uint32_t bits = 0;
  for (int lane = 0; lane < emulator::kLanes; ++lane) bits |= votes[lane] << lane;
  return bits;
}

inline int count_in_block(bool vote) {
  struct Poll {
    int voters = 0;
    int votes = 0;
    int result = 0;
  };
  static std::map<unsigned, Poll> polls;
  Poll& poll = polls[blockIdx.x];
  poll.votes += vote ? 1 : 0;
  if (std::cmp_equal(++poll.voters, blockDim.x)) poll = {.result = poll.votes};
  __syncthreads();
  return poll.result;
}

}  // namespace eaves::cuda
