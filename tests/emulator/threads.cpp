#include "threads.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "eaves/error.h"
#include "fiber.h"
#include "global_memory.h"
#include "launch_log.h"

namespace eaves::emulator {

Place place;

namespace {

constexpr std::size_t kSharedAlignment = 128;
/// No better aligned than is promised.
constexpr std::size_t kFirstSharedAddress = 9 * kSharedAlignment;

struct Barrier {
  /// The threads that have not exited.
  int members = 0;
  int arrived = 0;
  std::uint64_t round = 0;
  /// Its threads are [first, last) of the cluster.
  int first = 0;
  int last = 0;

  void reset(int begin, int end) { *this = {end - begin, 0, round + 2, begin, end}; }
};

struct Warp {
  Barrier barrier;
  /// Rounds alternate between two sets, because a lane may offer again before the others have read.
  Offer offers[2][kLanes] = {};
};

struct Block {
  unsigned index = 0;
  Barrier barrier;
  std::unique_ptr<std::byte, decltype(&std::free)> shared{nullptr, &std::free};
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
  int group;
};

struct Thread {
  unsigned index = 0;
  Block* block = nullptr;
  Warp* warp = nullptr;
  /// Null until it starts.
  Fiber* fiber = nullptr;
  const Barrier* waits_for = nullptr;
  bool arrived_at_cluster = false;
  std::uint64_t cluster_round = 0;
  int copy_groups = 0;
  std::vector<Copy> copies;
};

class Scheduler {
 public:
  void run(const cuda::Grid& launched, const std::function<void()>& kernel, bool reversed) {
    grid = launched;
    kernel_ = &kernel;
    began_ = false;
    place.threads.x = grid.threads;
    place.blocks.x = static_cast<unsigned>(grid.blocks);
    lay_out();
    const std::int64_t clusters = grid.blocks / grid.cluster;
    for (std::int64_t i = 0; i < clusters; ++i) {
      reversed_ = reversed != (i % 2 == 1);
      // Locking takes time in proportion to the arrays, so only the first cluster and the last start early.
      run_cluster(reversed ? clusters - 1 - i : i, i == 0 || i == clusters - 1);
    }
    if (!began_) throw DeviceError("emulator: the kernel never called begin_kernel()");
  }

  void begin_kernel() {
    if (!std::exchange(began_, true)) log_launch();
    if (early_) wait(kernel_ahead_);
  }

  void arrive(Barrier& barrier) {
    ++barrier.arrived;
    release_if_complete(barrier);
  }

  void arrive_and_wait(Barrier& barrier) {
    running->waits_for = &barrier;
    arrive(barrier);
    switch_from(*running->fiber);
  }

  void wait(const Barrier& barrier) {
    running->waits_for = &barrier;
    switch_from(*running->fiber);
  }

  [[noreturn]] void fail(const char* reason) {
    failure_ = reason;
    running->fiber->switch_to(host_);
    std::abort();
  }

  cuda::Grid grid{};
  Thread* running = nullptr;
  std::vector<Block> blocks;
  Barrier cluster;

 private:
  void lay_out() {
    const int warps = (grid.threads + kLanes - 1) / kLanes;
    const int total = grid.cluster * grid.threads;
    blocks.resize(grid.cluster);
    warps_.resize(std::max<std::size_t>(warps_.size(), std::size_t{1} * grid.cluster * warps));
    threads_.resize(std::max<std::size_t>(threads_.size(), total));
    for (Block& block : blocks) {
      void* memory = nullptr;
      if (posix_memalign(&memory, kSharedAlignment, grid.shared_bytes) != 0) throw std::bad_alloc();
      block.shared.reset(static_cast<std::byte*>(memory));
    }
    for (int i = 0; i < total; ++i) {
      threads_[i].index = i % grid.threads;
      threads_[i].block = &blocks[i / grid.threads];
      threads_[i].warp = &warps_[i / grid.threads * warps + i % grid.threads / kLanes];
    }
  }

  void run_cluster(std::int64_t index, bool starts_early) {
    cluster.reset(0, grid.cluster * grid.threads);
    for (int rank = 0; rank < grid.cluster; ++rank) {
      Block& block = blocks[rank];
      block.index = static_cast<unsigned>(index * grid.cluster + rank);
      block.barrier.reset(rank * grid.threads, (rank + 1) * grid.threads);
      std::memset(block.shared.get(), kPoison, grid.shared_bytes);
      for (int first = block.barrier.first; first < block.barrier.last; first += kLanes) {
        threads_[first].warp->barrier.reset(first, std::min(first + kLanes, block.barrier.last));
      }
    }
    for (int i = 0; i < cluster.last; ++i) {
      Thread& thread = threads_[i];
      thread.fiber = nullptr;
      thread.waits_for = &cluster;
      thread.arrived_at_cluster = false;
      thread.copies.clear();
    }
    wake(cluster);
    if (starts_early) run_until_all_wait();
    if (failure_ == nullptr) switch_from(host_);
    if (failure_ != nullptr || cluster.members > 0) abandon();
  }

  /// The kernel ahead ends only when no thread can go on without it.
  void run_until_all_wait() {
    kernel_ahead_.reset(cluster.first, cluster.last);
    set_global_locked(early_ = true);
    switch_from(host_);
    set_global_locked(early_ = false);
    wake(kernel_ahead_);
  }

  [[noreturn]] void abandon() {
    for (int i = 0; failure_ == nullptr; ++i) {
      running = &threads_[i];
      if (running->waits_for == &cluster) failure_ = "deadlock at a cluster barrier";
      if (running->waits_for == &running->block->barrier) failure_ = "deadlock at __syncthreads";
      if (running->waits_for == &running->warp->barrier) failure_ = "deadlock at a shuffle or vote";
    }
    ready_.clear();
    idle_.clear();
    fibers_.clear();
    throw DeviceError(std::string("emulator: ") + std::exchange(failure_, nullptr) + ", in thread " +
                      std::to_string(running->index) + " of block " + std::to_string(running->block->index));
  }

  /// The latest woken run first, so that each warp gets as far ahead of the others as its barriers let it.
  void wake(const Barrier& barrier) {
    for (int i = barrier.first; i < barrier.last; ++i) {
      Thread& thread = threads_[reversed_ ? i : barrier.first + barrier.last - 1 - i];
      if (thread.waits_for != &barrier) continue;
      thread.waits_for = nullptr;
      ready_.push_back(&thread);
    }
  }

  void release_if_complete(Barrier& barrier) {
    if (barrier.arrived == 0 || barrier.arrived < barrier.members) return;
    barrier.arrived = 0;
    ++barrier.round;
    wake(barrier);
  }

  void switch_from(Fiber& current) {
    if (ready_.empty()) return current.switch_to(host_);
    running = ready_.back();
    ready_.pop_back();
    place.thread.x = running->index;
    place.block.x = running->block->index;
    if (running->fiber == nullptr) {
      if (idle_.empty()) idle_.push_back(&fibers_.emplace_back(&serve));
      running->fiber = idle_.back();
      idle_.pop_back();
    }
    current.switch_to(*running->fiber);
  }

  /// A fiber takes thread after thread, so a kernel that never waits stays on one stack.
  [[noreturn]] static void serve();

  void exit_thread() {
    if (running->arrived_at_cluster && running->cluster_round == cluster.round) --cluster.arrived;
    for (Barrier* barrier : {&cluster, &running->block->barrier, &running->warp->barrier}) {
      --barrier->members;
      release_if_complete(*barrier);
    }
    // So that a neighbour that reads the shared memory of a finished block gets NaN.
    if (grid.cluster > 1 && running->block->barrier.members == 0) {
      std::memset(running->block->shared.get(), kPoison, grid.shared_bytes);
    }
    idle_.push_back(running->fiber);
    switch_from(*running->fiber);
  }

  const std::function<void()>* kernel_ = nullptr;
  bool reversed_ = false;
  bool began_ = false;
  bool early_ = false;
  Barrier kernel_ahead_;
  const char* failure_ = nullptr;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Thread*> ready_;
  Fiber host_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
};

Scheduler scheduler;

void Scheduler::serve() {
  while (true) {
    (*scheduler.kernel_)();
    scheduler.exit_thread();
  }
}

std::size_t shared_offset(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(block_shared());
}

}  // namespace

void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel, bool reversed) {
  scheduler.run(grid, kernel, reversed);
}

void fail(const char* reason) { scheduler.fail(reason); }

void note_begin_kernel() { scheduler.begin_kernel(); }

void sync_block() { scheduler.arrive_and_wait(scheduler.running->block->barrier); }

const Offer* meet_warp(const void* value, std::size_t bytes, unsigned mask) {
  if (mask != ~0U) fail("only whole warps can shuffle or vote");
  Warp& warp = *scheduler.running->warp;
  Offer* offers = warp.offers[warp.barrier.round % 2];
  Offer& own = offers[place.thread.x % kLanes];
  std::copy_n(static_cast<const std::byte*>(value), bytes, own.bytes);
  own.meeting = warp.barrier.round;
  scheduler.arrive_and_wait(warp.barrier);
  return offers;
}

void arrive_at_cluster() {
  Thread& thread = *scheduler.running;
  if (std::exchange(thread.arrived_at_cluster, true))
    fail("a second arrival at the cluster barrier before a wait");
  thread.cluster_round = scheduler.cluster.round;
  scheduler.arrive(scheduler.cluster);
}

void wait_for_cluster() {
  Thread& thread = *scheduler.running;
  if (!thread.arrived_at_cluster) fail("a wait at the cluster barrier without an arrival");
  if (thread.cluster_round == scheduler.cluster.round) scheduler.wait(scheduler.cluster);
  thread.arrived_at_cluster = false;
}

std::byte* block_shared() { return scheduler.running->block->shared.get(); }

std::uint32_t shared_address(const void* shared) {
  return static_cast<std::uint32_t>(kFirstSharedAddress + shared_offset(shared));
}

const std::byte* shared_bytes_at(std::uint32_t address, int bytes) {
  if (address < kFirstSharedAddress || address + bytes > kFirstSharedAddress + scheduler.grid.shared_bytes)
    fail("an address outside dynamic shared memory");
  return block_shared() + (address - kFirstSharedAddress);
}

void* map_to_block(const void* shared, int rank) {
  const std::size_t offset = shared_offset(shared);
  if (std::cmp_greater(offset, scheduler.grid.shared_bytes)) fail("only dynamic shared memory can be mapped");
  if (scheduler.grid.cooperative) fail("the shared memory of another block of a cooperative grid");
  if (rank < 0 || rank >= scheduler.grid.cluster) fail("a rank outside the cluster");
  const Block& block = scheduler.blocks[rank];
  if (block.barrier.members == 0) fail("the shared memory of a block that has finished");
  return block.shared.get() + offset;
}

void start_copy(void* shared, const void* global, int bytes) {
  if ((reinterpret_cast<std::uintptr_t>(shared) | reinterpret_cast<std::uintptr_t>(global)) % bytes != 0) {
    fail("a misaligned asynchronous copy");
  }
  if (is_locked(global)) fail("an asynchronous copy before begin_kernel()");
  std::memset(shared, kPoison, bytes);
  scheduler.running->copies.push_back({shared, global, bytes, scheduler.running->copy_groups});
}

void commit_copies() { ++scheduler.running->copy_groups; }

void wait_for_copies(int pending_groups) {
  Thread& thread = *scheduler.running;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.copy_groups - pending_groups; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace eaves::emulator
