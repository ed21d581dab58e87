#pragma once

// Where RoPE's cos and sin come from: the caller's tables, or exact phases. Either gives the angles of N
// neighbouring pairs in three steps, so that the waits overlap other work: locate() touches no global
// memory, fetch() starts the loads for one token, and resolve() uses them.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"
#include "problem/rope.h"

namespace eaves::cuda {

template <class C>
struct Angle {
  C cos;
  C sin;

  /// The FMAs are written out, since the compiler would contract differently in each kernel.
  EAVES_DEVICE void rotate(C& a, C& b) const {
    const C first = std::fma(a, cos, -(b * sin));
    b = std::fma(b, cos, a * sin);
    a = first;
  }
};

/// The angle of a phase in units of 2^-64 turns. In f32 the range is reduced in integers, to a quarter turn
/// either way, where minimax polynomials are within 2e-7. That takes half the instructions of sincospif.
template <class C>
EAVES_DEVICE Angle<C> angle_of(uint64_t phase) {
  Angle<C> angle;
  if constexpr (std::is_same_v<C, double>) {
    sincospi(static_cast<double>(static_cast<int64_t>(phase)) * 0x1p-63, &angle.sin, &angle.cos);
  } else {
    const auto high = static_cast<uint32_t>(phase >> 32);
    const float half_turns = static_cast<float>(static_cast<std::int32_t>(high << 1)) * 0x1p-32F;
    const float square = half_turns * half_turns;
    const auto horner = [&](float sum, auto... rest) { return ((sum = std::fma(sum, square, rest)), ...); };
    const uint32_t sign = (high + (1U << 30)) & 1U << 31;
    const auto with_sign = [&](float x) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x) ^ sign); };
    angle.cos = with_sign(horner(0.22008018F, -1.3320937F, 4.058451F, -4.9347954F, 1.0F));
    angle.sin = with_sign(horner(0.07765927F, -0.5982921F, 2.5500777F, -5.1677103F, std::numbers::pi_v<float>) *
                          half_turns);
  }
  return angle;
}

class TableAngles {
 public:
  /// The offsets into cos and sin, less their row.
  template <int N>
  struct Place {
    int64_t offsets[2];
    [[nodiscard]] EAVES_DEVICE int section(int /*pair*/) const { return 0; }
  };

  /// Cos and sin of each pair: the bits of a table's element, in the low end of a C.
  template <class C, int N>
  using Fetched = std::array<Pack<C, 1>, 2 * N>;

  explicit TableAngles(const RopeProblem& problem)
      : tables_{problem.cos, problem.sin},
        rows_(problem.table_rows),
        type_(problem.table_type),
        sin_sign_(problem.backward ? -1 : 1) {}

  [[nodiscard]] bool shared_by_batches() const {
    return tables_[0].batch_stride == 0 && tables_[1].batch_stride == 0;
  }
  [[nodiscard]] static constexpr int sections() { return 1; }

  template <int N>
  [[nodiscard]] EAVES_DEVICE Place<N> locate(int64_t batch, int64_t pair) const {
    const auto offset = [&](const AngleTable& table) {
      return opaque(batch * table.batch_stride + pair * table.pair_stride);
    };
    return {offset(tables_[0]), offset(tables_[1])};
  }

  template <class T, int N>
  [[nodiscard]] EAVES_DEVICE Fetched<Compute<T>, N> fetch(const Place<N>& place,
                                                          const std::array<int64_t, N>& positions) const {
    Fetched<Compute<T>, N> fetched;
    const int64_t row = positions[0];
    if (row < 0 || row >= rows_) {
      // All ones is a NaN in every type.
      for (auto& bits : fetched) {
        for (uint32_t& word : bits.word) word = ~0U;
      }
      return fetched;
    }
    with_table<T>([&]<class U>(std::type_identity<U>) {
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        const AngleTable& table = tables_[i % 2];
        const int64_t offset = place.offsets[i % 2] + row * table.row_stride + i / 2 * table.pair_stride;
        fetched[i] = std::bit_cast<Pack<Compute<T>, 1>>(load<U, 1>(static_cast<const U*>(table.data) + offset));
      }
    });
    return fetched;
  }

  template <class T, int N, class C = Compute<T>>
  [[nodiscard]] EAVES_DEVICE std::array<Angle<C>, N> resolve(const Fetched<C, N>& fetched) const {
    std::array<Angle<C>, N> angles;
    with_table<T>([&]<class U>(std::type_identity<U>) {
      const auto value = [&](int i) { return widen(std::bit_cast<Pack<U, 1>>(fetched[i]))[0]; };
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
    uint64_t turns[N];
    /// Which of a token's positions the pair follows.
    [[nodiscard]] EAVES_DEVICE int section(int pair) const {
      return static_cast<int>(turns[pair] & kSectionBits);
    }
  };

  /// The phases.
  template <class C, int N>
  using Fetched = std::array<uint64_t, N>;

  PhaseAngles(const Phases& phases, int64_t pairs, bool backward)
      : amplitudes_{phases.amplitude, backward ? -phases.amplitude : phases.amplitude},
        float_amplitudes_{static_cast<float>(amplitudes_.cos), static_cast<float>(amplitudes_.sin)},
        sections_(phases.position_axes != nullptr ? 3 : 1) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      turns_[pair] = (phases.turns[pair] & ~kSectionBits) | (sections_ > 1 ? phases.position_axes[pair] : 0);
    }
  }

  [[nodiscard]] static bool shared_by_batches() { return true; }
  [[nodiscard]] constexpr int sections() const { return sections_; }

  template <int N>
  [[nodiscard]] EAVES_DEVICE Place<N> locate(int64_t /*batch*/, int64_t pair) const {
    Place<N> place;
#pragma unroll
    for (int i = 0; i < N; ++i) place.turns[i] = opaque(turns_[pair + i]);
    return place;
  }

  template <class T, int N>
  [[nodiscard]] EAVES_DEVICE Fetched<Compute<T>, N> fetch(const Place<N>& place,
                                                          const std::array<int64_t, N>& positions) const {
    Fetched<Compute<T>, N> phases;
#pragma unroll
    for (int i = 0; i < N; ++i) phases[i] = place.turns[i] * static_cast<uint64_t>(positions[i]);
    return phases;
  }

  template <class T, int N, class C = Compute<T>>
  [[nodiscard]] EAVES_DEVICE std::array<Angle<C>, N> resolve(const Fetched<C, N>& phases) const {
    const auto amplitudes = std::get<Angle<C>>(std::pair(amplitudes_, float_amplitudes_));
    std::array<Angle<C>, N> angles;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Angle<C> unit = angle_of<C>(phases[i]);
      angles[i] = {unit.cos * amplitudes.cos, unit.sin * amplitudes.sin};
    }
    return angles;
  }

 private:
  /// A pair's section replaces its frequency's last bits, which are under 1e-9 of a turn at position 2^31.
  static constexpr uint64_t kSectionBits = 3;

  /// In both compute types, since a conversion from f64 is slow on a GPU.
  Angle<double> amplitudes_;
  Angle<float> float_amplitudes_;
  int sections_;
  uint64_t turns_[Capacity]{};
};

}  // namespace eaves::cuda
