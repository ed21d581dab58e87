#pragma once

// RoPE element by element: for any strides, alignment and row length, and the shortest path for a small call.

#include "cuda/rope/rope.cuh"

namespace eaves::cuda {

/// A thread takes one unit, which is a pair or a feature that passes through, of so many heads.
inline constexpr int kHeadsPerThread = 4;

struct ArrayOfUnits {
  HeadArray array;
  Divisor units;
  Divisor head_groups;
  Divisor tokens;
};

template <class T, class Angles>
__global__ void __launch_bounds__(kRopeThreads)
    rope_elements(const __grid_constant__ RopeArgs<ArrayOfUnits, Angles> args) {
  using C = Compute<T>;
  const ArrayOfUnits& work = args.shares.work();
  const HeadArray& array = work.array;
  const auto [row, unit] = work.units.divide(args.shares.block() * kRopeThreads + thread_index());
  const auto [flat_token, head_group] = work.head_groups.divide(row);
  const auto [batch, token] = work.tokens.divide(flat_token);
  const int64_t head = head_group * kHeadsPerThread;
  const int heads = batch < args.tokens.batches ? at_most(array.heads - head, kHeadsPerThread) : 0;
  const bool rotates = unit < array.pairs;
  const int64_t feature = !rotates ? array.pairs + unit : args.tokens.interleaved ? 2 * unit : unit;
  const int64_t gap = !rotates ? 0 : args.tokens.interleaved ? 1 : array.pairs;
  const T* in = static_cast<const T*>(array.in) + batch * array.in_strides.batch +
                token * array.in_strides.token + head * array.in_strides.head +
                feature * array.in_strides.feature;
  const int64_t origin =
      batch * array.out_strides.batch + head * array.out_strides.head + feature * array.out_strides.feature;
  const bool quantised = array.out.type != dtype_of<T>;

  // Addresses are formed before the wait for the previous kernel. Heads past the last repeat it, and a
  // feature that passes through is its own partner, so that no access has a condition.
  const T* from[2][kHeadsPerThread];
  int64_t to[2][kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int own = std::min(i, heads - 1);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      from[side][i] = opaque(in + own * array.in_strides.head + side * gap * array.in_strides.feature);
      to[side][i] = opaque(origin + own * array.out_strides.head + side * gap * array.out_strides.feature);
    }
  }
  const auto angle_place = args.angles.template locate<1>(batch, rotates ? unit : 0);
  const int64_t position_offset = opaque(args.tokens.position_offset(batch, token, angle_place.section(0)));
  if (heads == 0) return;
  admit_next_kernel();
  begin_kernel();

  const int64_t slot = args.tokens.slot_of(array, token);
  const int64_t position = rotates ? args.tokens.position_at(position_offset, token) : 0;
  Pack<T, 1> elements[2][kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < 2 * kHeadsPerThread; ++i) elements[i % 2][i / 2] = load<T, 1>(from[i % 2][i / 2]);
  typename Angles::template Fetched<C, 1> fetched;
  if (rotates) fetched = args.angles.template fetch<T, 1>(angle_place, {position});
  const int64_t place = args.tokens.out_offset(array, slot);
  if (place == Tokens::kSkipped) return;

  const auto write = [&]<class U>(int side, const Pack<U, kHeadsPerThread>& pack) {
#pragma unroll
    for (int i = 0; i < kHeadsPerThread; ++i)
      store_bits(static_cast<U*>(array.out.data) + place + to[side][i], pack.bits(i));
  };
  if (!rotates && !quantised) {
#pragma unroll
    for (int i = 0; i < kHeadsPerThread; ++i)
      store(static_cast<T*>(array.out.data) + place + to[0][i], elements[0][i]);
    return;
  }

  Values<C, kHeadsPerThread> a;
  Values<C, kHeadsPerThread> b;
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    a[i] = widen(elements[0][i])[0];
    b[i] = widen(elements[1][i])[0];
  }
  if (rotates) {
    const Angle<C> angle = args.angles.template resolve<T, 1>(fetched)[0];
#pragma unroll
    for (int i = 0; i < kHeadsPerThread; ++i) angle.rotate(a[i], b[i]);
  }
  if (!quantised) {
    write(0, narrow<T>(a));
    return write(1, narrow<T>(b));
  }
  const C scale = value_of<C>(array.scale);
  for (C& value : a) value /= scale;
  for (C& value : b) value /= scale;
  switch_fp8(array.out.type, [&]<class Fp8>(std::type_identity<Fp8>) {
    write(0, narrow<Fp8>(a));
    if (rotates) write(1, narrow<Fp8>(b));
  });
}

template <class T, class Angles>
void launch_rope_elements(std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
                          const Queue& queue) {
  RopeArgs<ArrayOfUnits, Angles> args{tokens, {}, angles};
  for (const HeadArray& array : arrays) {
    if (array.empty()) continue;
    const int64_t units = array.features - array.pairs;
    const int64_t head_groups = ceil_div(array.heads, kHeadsPerThread);
    args.shares.add({array, Divisor(units), Divisor(head_groups), Divisor(tokens.count)},
                    ceil_div(tokens.batches * tokens.count * head_groups * units, kRopeThreads));
  }
  if (args.shares.blocks() > 0)
    launch(rope_elements<T, Angles>, {args.shares.blocks(), kRopeThreads}, queue, args);
}

}  // namespace eaves::cuda
