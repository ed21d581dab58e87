#pragma once

#include <array>

#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// The turns that shared memory takes over a warp's access of up to a word a lane, at address_of(lane).
/// Lanes that share a word must not have another of its bank between them.
template <class AddressOf>
int bank_conflicts(AddressOf address_of) {
  std::array<int, kWarp> last_word;
  last_word.fill(-1);
  std::array<int, kWarp> words{};
  int most = 0;
  for (int lane = 0; lane < kWarp; ++lane) {
    const int word = address_of(lane) >> 2;
    const int bank = word & (kWarp - 1);
    if (last_word[bank] != word) most = std::max(most, ++words[bank]);
    last_word[bank] = word;
  }
  return most;
}

}  // namespace eaves::cuda
