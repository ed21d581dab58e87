// dot and nrm2: each block sums one stretch, and a second kernel joins the blocks in a fixed order.

#include "cuda/engine/reduce/block.cuh"
#include "problem/reduce.h"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kJoinThreads = 1024;
/// Blocks for each multiprocessor on long vectors.
constexpr int kDotBlocks = 4;  // H100
/// Up to so many rounds of loads, one block beats a second launch.
constexpr int kSingleBlockRounds = 2;

template <class T>
struct Vector {
  const T* data;
  int64_t stride;
  Extent extent;

  Vector() = default;
  Vector(const void* first, int64_t count, int64_t step)
      : data(static_cast<const T*>(first)),
        stride(step),
        extent(extent_of_rows(first, kWidth<T>, count, step, 1)) {}
};

template <class T, int Inputs>
struct StretchArgs {
  Vector<T> in[Inputs];
  int64_t count;
  int stretch;
  /// The result if there is one block, and otherwise each block's sums.
  Compute<T>* out;
};

/// The packs that a thread has in flight.
template <bool Aligned>
constexpr int kInFlight = Aligned ? 8 : 4;

/// Calls visit(packs) on this thread's share of the block's stretch, padded with zeros.
template <bool Aligned, class T, int Inputs, class Visit>
EAVES_DEVICE void for_each_pack(const StretchArgs<T, Inputs>& args, Visit visit) {
  constexpr int N = kLanes<T>;
  constexpr int kUnroll = kInFlight<Aligned> / Inputs;
  constexpr int kStep = kThreads * N;
  const int64_t begin = block_index() * args.stretch;
  const int count = at_most(args.count - begin, args.stretch);
#pragma unroll 1
  for (int at = thread_index() * N; at < count;) {
    bool whole = at + (kUnroll - 1) * kStep + N <= count;
#pragma unroll
    for (const Vector<T>& in : args.in) {
      const T* source = in.data + begin + at;
      whole = whole && (Aligned || (in.stride == 1 && Window<T>::fits(source, in.extent) &&
                                    Window<T>::fits(source + (kUnroll - 1) * kStep, in.extent)));
    }
    Pack<T> packs[Inputs];
    if (whole) {
      Window<T> windows[kUnroll][Inputs];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int i = 0; i < Inputs; ++i) {
          const T* source = args.in[i].data + begin + at + u * kStep;
          Aligned ? windows[u][i].assign(load(source)) : windows[u][i].read(source);
        }
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int i = 0; i < Inputs; ++i) packs[i] = windows[u][i].pack();
        visit(packs);
      }
      at += kUnroll * kStep;
    } else {
#pragma unroll
      for (int i = 0; i < Inputs; ++i) {
        const Vector<T>& in = args.in[i];
        packs[i] = Aligned && at + N <= count
                       ? load(in.data + begin + at)
                       : load_some(in.data + (begin + at) * in.stride, 0, count - at, in.stride);
      }
      visit(packs);
      at += kStep;
    }
  }
}

struct Dot {
  static constexpr int kInputs = 2;
  static constexpr int kSums = 1;

  template <bool Aligned, class T>
  static EAVES_DEVICE Values<Compute<T>, kSums> accumulate(const StretchArgs<T, kInputs>& args) {
    Values<Compute<T>, 2> sums{};
    for_each_pack<Aligned>(args, [&](const Pack<T>(&packs)[2]) {
      const auto x = widen(packs[0]);
      const auto y = widen(packs[1]);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) sums[i % 2] += x[i] * y[i];
    });
    return {sums[0] + sums[1]};
  }

  template <class C>
  static EAVES_DEVICE C finish(const Values<C, kSums>& sums) {
    return sums[0];
  }
};

/// Magnitudes between 1 / kLimit and kLimit are safe to square, and kScale brings the others there.
template <class C>
constexpr C kLimit = static_cast<C>(sizeof(C) == 4 ? 0x1p42 : 0x1p400);
template <class C>
constexpr C kScale = static_cast<C>(sizeof(C) == 4 ? 0x1p86 : 0x1p600);

/// Blue's three sums, of small, middling and large squares. A thread first sums its squares as they are,
/// and only if its largest element makes that unsafe does it read its share again, scaled.
struct Nrm2 {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 3;

  template <bool Aligned, class T>
  static EAVES_DEVICE Values<Compute<T>, kSums> accumulate(const StretchArgs<T, kInputs>& args) {
    using C = Compute<T>;
    constexpr bool kNarrowRange = kWidth<T> == 1 || std::is_same_v<T, f16>;
    Values<C, 2> sums{};
    C largest = 0;
    for_each_pack<Aligned>(args, [&](const Pack<T>(&packs)[1]) {
      const auto x = widen(packs[0]);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i) {
        sums[i % 2] += x[i] * x[i];
        if constexpr (!kNarrowRange) largest = std::fmax(largest, std::fabs(x[i]));
      }
    });
    const bool large = largest > kLimit<C>;
    if (!large && (largest == 0 || largest >= 1 / kLimit<C>)) return {0, sums[0] + sums[1], 0};
    const C scale = large ? 1 / kScale<C> : kScale<C>;
    C sum = 0;
    for_each_pack<Aligned>(args, [&](const Pack<T>(&packs)[1]) {
#pragma unroll
      for (const C x : widen(packs[0])) sum += (x * scale) * (x * scale);
    });
    return {large ? 0 : sum, 0, large ? sum : 0};
  }

  template <class C>
  static EAVES_DEVICE C finish(const Values<C, kSums>& sums) {
    const auto [small, middling, large] = sums;
    if (small == 0 && large == 0) return std::sqrt(middling);
    if (std::isnan(small + middling + large)) return small + middling + large;
    return std::hypot(std::hypot(std::sqrt(large) * kScale<C>, std::sqrt(middling)),
                      std::sqrt(small) / kScale<C>);
  }
};

template <class Op, class T, bool Aligned>
__global__ void __launch_bounds__(kThreads, 4)
    sum_stretches(const __grid_constant__ StretchArgs<T, Op::kInputs> args) {
  begin_kernel();
  admit_next_kernel();
  const auto sums = sum_block(Op::template accumulate<Aligned>(args));
  if (thread_index() != 0) return;
  if (gridDim.x == 1) {
    *args.out = Op::finish(sums);
    return;
  }
#pragma unroll
  for (int i = 0; i < Op::kSums; ++i) args.out[i * int64_t{gridDim.x} + block_index()] = sums[i];
}

template <class C>
struct JoinArgs {
  const C* partials;
  int64_t blocks;
  C* out;
};

template <class Op, class C>
__global__ void __launch_bounds__(kJoinThreads) join_stretches(const __grid_constant__ JoinArgs<C> args) {
  begin_kernel();
  admit_next_kernel();
  Values<C, Op::kSums> sums{};
#pragma unroll 4
  for (int64_t block = thread_index(); block < args.blocks; block += block_threads()) {
#pragma unroll
    for (int i = 0; i < Op::kSums; ++i) sums[i] += args.partials[i * args.blocks + block];
  }
  sums = sum_block(sums);
  if (thread_index() == 0) *args.out = Op::finish(sums);
}

template <class Op, class T>
void reduce(StretchArgs<T, Op::kInputs> args, const Queue& queue) {
  using C = Compute<T>;
  constexpr int kRound = kThreads * kLanes<T> * kInFlight<true> / Op::kInputs;
  constexpr int kMaxRounds = 32;  // keeps an accumulator's chain of additions short
  const int64_t rounds = std::max<int64_t>(1, ceil_div<int64_t>(args.count, kRound));
  const int64_t spread = ceil_div<int64_t>(rounds, kDotBlocks * queue.info().multiprocessors);
  args.stretch =
      kRound * static_cast<int>(rounds <= kSingleBlockRounds ? rounds : std::min<int64_t>(spread, kMaxRounds));
  const int64_t blocks = ceil_div<int64_t>(rounds * kRound, args.stretch);
  const bool aligned = std::ranges::all_of(
      args.in, [](const Vector<T>& in) { return in.stride == 1 && misalignment(in.data) == 0; });

  C* result = args.out;
  const Scratch partials(queue, blocks > 1 ? blocks * Op::kSums * sizeof(C) : 0);
  if (blocks > 1) args.out = partials.as<C>();
  launch(aligned ? sum_stretches<Op, T, true> : sum_stretches<Op, T, false>, {blocks, kThreads}, queue, args);
  if (blocks > 1) {
    launch(join_stretches<Op, C>, {1, power_of_two(blocks, kWarp, kJoinThreads)}, queue,
           {partials.as<C>(), blocks, result});
  }
}

}  // namespace

void run(const DotProblem& problem, const Queue& queue) {
  with_any_float(problem.type, [&]<class T>(std::type_identity<T>) {
    reduce<Dot, T>(
        {{{problem.x, problem.count, problem.x_stride}, {problem.y, problem.count, problem.y_stride}},
         problem.count,
         0,
         static_cast<Compute<T>*>(problem.out)},
        queue);
  });
}

void run(const Nrm2Problem& problem, const Queue& queue) {
  with_any_float(problem.type, [&]<class T>(std::type_identity<T>) {
    reduce<Nrm2, T>(
        {{{problem.x, problem.count, problem.stride}}, problem.count, 0, static_cast<Compute<T>*>(problem.out)},
        queue);
  });
}

}  // namespace eaves::cuda
