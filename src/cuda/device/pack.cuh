#pragma once

// Packs: neighbouring elements that a thread moves in one access and holds as raw words.

#include <array>
#include <bit>
#include <cstring>

#include "core/floats.h"
#include "cuda/device/intrinsics.cuh"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

template <class T>
inline constexpr int kWidth = sizeof(T);

/// The elements in a full pack.
template <class T>
inline constexpr int kLanes = kPackBytes / kWidth<T>;

template <int Words>
struct alignas(4 * Words) WordGroup {
  uint32_t word[Words];
};

/// An element or access of so many bytes, with no meaning attached.
template <int Bytes>
using Raw =
    std::conditional_t<Bytes == 1, std::uint8_t,
                       std::conditional_t<Bytes == 2, std::uint16_t, WordGroup<std::max(1, Bytes / 4)>>>;

template <class Body>
void with_width(int width, Body&& body) {
  if (width == 1) return body(std::type_identity<Raw<1>>{});
  if (width == 2) return body(std::type_identity<Raw<2>>{});
  if (width == 4) return body(std::type_identity<Raw<4>>{});
  if (width == 8) return body(std::type_identity<Raw<8>>{});
  if (width == 16) return body(std::type_identity<Raw<16>>{});
  refuse_unlisted_type();
}

template <class T, int N = kLanes<T>>
struct Pack {
  static constexpr int kBytes = N * kWidth<T>;
  static constexpr int kWords = ceil_div(kBytes, 4);
  /// What load() and store() need of an address.
  static constexpr int kAlignment = std::min(kBytes, kPackBytes);

  uint32_t word[kWords];

  /// Element i's bits. i must be known at compile time, or the pack leaves the registers.
  [[nodiscard]] EAVES_DEVICE Raw<kWidth<T>> bits(int i) const {
    if constexpr (kWidth<T> < 4) {
      return static_cast<Raw<kWidth<T>>>(word[i * kWidth<T> / 4] >> (i * kWidth<T> % 4 * 8));
    } else {
      Raw<kWidth<T>> element;
#pragma unroll
      for (int w = 0; w < kWidth<T> / 4; ++w) element.word[w] = word[i * (kWidth<T> / 4) + w];
      return element;
    }
  }

  /// Fills element i, which must be zero so far.
  EAVES_DEVICE void insert(int i, Raw<kWidth<T>> element) {
    if constexpr (kWidth<T> < 4) {
      word[i * kWidth<T> / 4] |= static_cast<uint32_t>(element) << (i * kWidth<T> % 4 * 8);
    } else {
#pragma unroll
      for (int w = 0; w < kWidth<T> / 4; ++w) word[i * (kWidth<T> / 4) + w] = element.word[w];
    }
  }
};

__host__ EAVES_DEVICE int misalignment(const void* address, int alignment = kPackBytes) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) & (alignment - 1));
}

template <class T>
EAVES_DEVICE Raw<kWidth<T>> load_bits(const T* address) {
  return *reinterpret_cast<const Raw<kWidth<T>>*>(address);
}

template <class T>
EAVES_DEVICE void store_bits(T* address, Raw<kWidth<T>> bits) {
  *reinterpret_cast<Raw<kWidth<T>>*>(address) = bits;
}

template <class T, int N = kLanes<T>>
EAVES_DEVICE Pack<T, N> load(const T* address) {
  using Access = Raw<Pack<T, N>::kAlignment>;
  constexpr int kAccesses = Pack<T, N>::kBytes / kWidth<Access>;
  Pack<Access, kAccesses> loaded{};
#pragma unroll
  for (int i = 0; i < kAccesses; ++i) loaded.insert(i, load_bits(reinterpret_cast<const Access*>(address) + i));
  return std::bit_cast<Pack<T, N>>(loaded);
}

/// A full pack that this multiprocessor will not read again. Streams read about 3% faster so (H100).
template <class T>
EAVES_DEVICE Pack<T> load_once(const T* address) {
  return std::bit_cast<Pack<T>>(load_words_once(address));
}

template <class T, int N>
EAVES_DEVICE void store(T* address, const Pack<T, N>& pack) {
  using Access = Raw<Pack<T, N>::kAlignment>;
  constexpr int kAccesses = Pack<T, N>::kBytes / kWidth<Access>;
  const auto stored = std::bit_cast<Pack<Access, kAccesses>>(pack);
#pragma unroll
  for (int i = 0; i < kAccesses; ++i) store_bits(reinterpret_cast<Access*>(address) + i, stored.bits(i));
}

/// Elements [first, last) of a pack, one access each; the others are zero.
template <class T, int N = kLanes<T>>
EAVES_DEVICE Pack<T, N> load_some(const T* address, int first, int last, int64_t stride = 1) {
  Pack<T, N> pack{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i >= first && i < last) pack.insert(i, load_bits(address + i * stride));
  }
  return pack;
}

template <class T, int N>
EAVES_DEVICE void store_some(T* address, const Pack<T, N>& pack, int first, int last, int64_t stride = 1) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i >= first && i < last) store_bits(address + i * stride, pack.bits(i));
  }
}

/// The bytes between an array's lowest and highest element, all of which can be read.
struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;

  /// Whether the aligned accesses of so many bytes that cover [first, last) stay inside.
  [[nodiscard]] EAVES_DEVICE bool holds_packs_around(const void* first, const void* last,
                                                     unsigned bytes = kPackBytes) const {
    const std::uintptr_t round = ~std::uintptr_t{bytes - 1};
    return (reinterpret_cast<std::uintptr_t>(first) & round) >= begin &&
           ((reinterpret_cast<std::uintptr_t>(last) + bytes - 1) & round) <= end;
  }
};

/// A pack at any address, read as the two aligned packs around it. Reading and shifting are separate
/// steps, so that several reads can be in flight.
template <class T, int N = kLanes<T>>
class Window {
  static constexpr int kBytes = Pack<T, N>::kBytes;
  static constexpr int kWords = Pack<T, N>::kWords;
  static_assert(kBytes <= kPackBytes);

 public:
  /// Whether read() stays within the array. It may not, within a pack of either end.
  static EAVES_DEVICE bool fits(const T* address, const Extent& extent) {
    return extent.holds_packs_around(address, address + N, kBytes);
  }

  EAVES_DEVICE void read(const T* address) {
    shift_ = N == 1 ? 0 : misalignment(address, kBytes);
    const T* aligned = reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(address) - shift_);
    low_ = load<T, N>(aligned);
    if (shift_ != 0) high_ = load<T, N>(aligned + N);
  }

  /// Takes a pack that was read some other way.
  EAVES_DEVICE void assign(const Pack<T, N>& pack) {
    low_ = pack;
    shift_ = 0;
  }

  [[nodiscard]] EAVES_DEVICE Pack<T, N> pack() const {
    if constexpr (N == 1) {
      return low_;
    } else if constexpr (kBytes == 2) {
      return {{(low_.word[0] | high_.word[0] << 16) >> 8 * shift_ & 0xFFFF}};
    } else {
      return shifted();
    }
  }

 private:
  [[nodiscard]] EAVES_DEVICE Pack<T, N> shifted() const {
    uint32_t words[2 * kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      words[w] = low_.word[w];
      words[kWords + w] = high_.word[w];
    }
#pragma unroll
    for (int step = kWords / 2; step >= std::max(1, kWidth<T> / 4); step /= 2) {
#pragma unroll
      for (int w = 0; w < kWords + step; ++w) words[w] = (shift_ & 4 * step) != 0 ? words[w + step] : words[w];
    }
    Pack<T, N> result;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      result.word[w] = kWidth<T> < 4 ? __funnelshift_r(words[w], words[w + 1], 8 * shift_) : words[w];
    }
    return result;
  }

  Pack<T, N> low_{};
  Pack<T, N> high_{};
  int shift_ = 0;
};

}  // namespace eaves::cuda
