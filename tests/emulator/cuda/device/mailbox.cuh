#pragma once

// Stands in for src/cuda/device/mailbox.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

class Mailbox {
 public:
  void open() { *this = {}; }

  template <class T>
  void send(int turn, void* shared, int rank, const T& message) {
    if (address_of(shared) % (sizeof(T) % 8 == 0 ? 8 : 4) != 0) emulator::fail("a misaligned message");
    std::memcpy(in_cluster_block(shared, rank), &message, sizeof(T));
    in_cluster_block(this, rank)->received_[turn & 1] += sizeof(T);
  }

  void receive(int turn, int bytes) {
    if (threadIdx.x == 0) expected_[turn & 1] += bytes;
    if (threadIdx.x == 0 && turns_++ != turn) emulator::fail("a mailbox's turn is out of order");
    cluster_sync();
    if (received_[turn & 1] != expected_[turn & 1])
      emulator::fail("a mailbox got other bytes than it waits for");
  }

 private:
  /// Counts that wrap round, so that this has the size of the real one.
  std::uint16_t received_[2] = {};
  std::uint16_t expected_[2] = {};
  std::int64_t turns_ = 0;
};

}  // namespace eaves::cuda
