#pragma once

// Where RoPE's cos and sin come from: the caller's tables, or exact phases. Either gives the angles of N
// neighbouring pairs in three steps, so that the waits overlap other work: locate() touches no global
// memory, fetch() starts the loads, and resolve() uses them.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"
#include "problem/rope.h"

namespace eaves::cuda {

template <class C>
struct Angle {
  C cos;
  C sin;

  EAVES_DEVICE void turn(C& a, C& b) const {
    const C first = a * cos - b * sin;
    b = b * cos + a * sin;
    a = first;
  }
};

class TableAngles {
 public:
  /// The offsets of the position, and of cos and sin, which lack their row if there are positions.
  template <int N>
  using Place = Offsets<3>;

  /// Cos and sin of each pair: the bits of a table's element, in the low end of a C.
  template <class C, int N>
  struct Fetched {
    Pack<C, 1> bits[2 * N];
  };

  explicit TableAngles(const RopeProblem& problem)
      : positions_(problem.positions),
        tables_{problem.cos, problem.sin},
        rows_(problem.table_rows),
        type_(problem.table_type),
        sin_sign_(problem.backward ? -1 : 1) {}

  [[nodiscard]] bool shared_by_batches() const {
    return positions_.batch_stride == 0 && tables_[0].batch_stride == 0 && tables_[1].batch_stride == 0;
  }

  template <int N>
  [[nodiscard]] EAVES_DEVICE Place<N> locate(int64_t batch, int64_t token, int64_t pair) const {
    const int64_t row = positions_.array.data == nullptr ? token : 0;
    const auto offset = [&](const AngleTable& table) {
      return settled(batch * table.batch_stride + row * table.row_stride + pair * table.pair_stride);
    };
    return {offset(tables_[0]), offset(tables_[1]),
            batch * positions_.batch_stride + token * positions_.token_stride};
  }

  template <class T, int N>
  [[nodiscard]] EAVES_DEVICE Fetched<Compute<T>, N> fetch(Place<N> place) const {
    Fetched<Compute<T>, N> fetched;
    if (positions_.array.data != nullptr) {
      const int64_t row = load_index(positions_.array, place[2]);
      if (row < 0 || row >= rows_) {
        // All ones is a NaN in every type.
        for (auto& bits : fetched.bits) {
          for (uint32_t& word : bits.word) word = ~0U;
        }
        return fetched;
      }
      place[0] += row * tables_[0].row_stride;
      place[1] += row * tables_[1].row_stride;
    }
    with_table<T>([&]<class U>(std::type_identity<U>) {
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        const AngleTable& table = tables_[i % 2];
        fetched.bits[i] = std::bit_cast<Pack<Compute<T>, 1>>(
            load<U, 1>(static_cast<const U*>(table.data) + place[i % 2] + i / 2 * table.pair_stride));
      }
    });
    return fetched;
  }

  template <class T, int N, class C = Compute<T>>
  [[nodiscard]] EAVES_DEVICE std::array<Angle<C>, N> resolve(const Fetched<C, N>& fetched) const {
    std::array<Angle<C>, N> angles;
    with_table<T>([&]<class U>(std::type_identity<U>) {
      const auto value = [&](int i) { return widen(std::bit_cast<Pack<U, 1>>(fetched.bits[i]))[0]; };
#pragma unroll
      for (int i = 0; i < N; ++i) angles[i] = {value(2 * i), value(2 * i + 1) * sin_sign_};
    });
    return angles;
  }

 private:
  template <class T, class Body>
  EAVES_DEVICE void with_table(Body body) const {
    if (kWidth<T> == 2 && type_ == dtype_of<T>) return body(std::type_identity<T>{});
    body(std::type_identity<Compute<T>>{});
  }

  Positions positions_;
  AngleTable tables_[2];
  int64_t rows_;
  DType type_;
  float sin_sign_;
};

/// Carries up to `Capacity` frequencies by value, so that a captured launch needs no other memory.
template <int Capacity>
class PhaseAngles {
 public:
  template <int N>
  struct Place {
    int64_t offset;
    uint64_t turns[N];
  };

  template <class C, int N>
  struct Fetched {
    int64_t positions[N];
    uint64_t turns[N];
  };

  PhaseAngles(const Phases& phases, int64_t pairs, const Positions& positions, bool backward)
      : positions_(positions),
        cos_amplitude_(phases.amplitude),
        sin_amplitude_(backward ? -phases.amplitude : phases.amplitude),
        sections_(phases.position_axes != nullptr) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      turns_[pair] = (phases.turns[pair] & ~kSectionBits) | (sections_ ? phases.position_axes[pair] : 0);
    }
  }

  [[nodiscard]] bool shared_by_batches() const { return positions_.batch_stride == 0; }

  template <int N>
  [[nodiscard]] EAVES_DEVICE Place<N> locate(int64_t batch, int64_t token, int64_t pair) const {
    Place<N> place{settled(batch * positions_.batch_stride + token * positions_.token_stride), {}};
#pragma unroll
    for (int i = 0; i < N; ++i) place.turns[i] = settled(turns_[pair + i]);
    return place;
  }

  template <class T, int N>
  [[nodiscard]] EAVES_DEVICE Fetched<Compute<T>, N> fetch(const Place<N>& place) const {
    Fetched<Compute<T>, N> fetched;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      fetched.turns[i] = place.turns[i];
      int64_t offset = place.offset;
      if (sections_) offset += static_cast<int64_t>(place.turns[i] & kSectionBits) * positions_.section_stride;
      fetched.positions[i] = load_index(positions_.array, offset);
    }
    return fetched;
  }

  template <class T, int N, class C = Compute<T>>
  [[nodiscard]] EAVES_DEVICE std::array<Angle<C>, N> resolve(const Fetched<C, N>& fetched) const {
    std::array<Angle<C>, N> angles;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint64_t phase = fetched.turns[i] * static_cast<uint64_t>(fetched.positions[i]);
      C sin;
      C cos;
      if constexpr (std::is_same_v<C, double>) {
        sincospi(static_cast<double>(static_cast<int64_t>(phase)) * 0x1p-63, &sin, &cos);
      } else {
        sincospif(static_cast<float>(static_cast<std::int32_t>(phase >> 32)) * 0x1p-31F, &sin, &cos);
      }
      angles[i] = {cos * static_cast<C>(cos_amplitude_), sin * static_cast<C>(sin_amplitude_)};
    }
    return angles;
  }

 private:
  /// A pair's section replaces its frequency's last bits, which are under 1e-9 of a turn at position 2^31.
  static constexpr uint64_t kSectionBits = 3;

  Positions positions_;
  double cos_amplitude_;
  double sin_amplitude_;
  bool sections_;
  uint64_t turns_[Capacity]{};
};

}  // namespace eaves::cuda
