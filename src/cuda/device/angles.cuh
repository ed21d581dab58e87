#pragma once

// Where RoPE's cos and sin come from: the caller's tables, or exact phases.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"
#include "problem/rope.h"

namespace eaves::cuda {

template <class C>
struct alignas(2 * sizeof(C)) Angle {
  C cos;
  C sin;

  [[nodiscard]] EAVES_DEVICE Values<C, 2> turn(C a, C b) const {
    return {a * cos - b * sin, b * cos + a * sin};
  }
};

class TableAngles {
 public:
  explicit TableAngles(const RopeProblem& problem)
      : positions_(problem.positions),
        cos_(problem.cos),
        sin_(problem.sin),
        rows_(problem.table_rows),
        type_(problem.table_type) {}

  [[nodiscard]] bool shared_by_batches() const {
    return positions_.batch_stride == 0 && cos_.batch_stride == 0 && sin_.batch_stride == 0;
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Angle<C> at(int64_t batch, int64_t token, int64_t pair) const {
    Angle<C> angle{std::numeric_limits<C>::quiet_NaN(), std::numeric_limits<C>::quiet_NaN()};
    int64_t row = token;
    if (positions_.array.data != nullptr) {
      row = load_index(positions_.array, batch * positions_.batch_stride + token * positions_.token_stride);
      if (row < 0 || row >= rows_) return angle;
    }
    const auto offset = [&](const AngleTable& table) {
      return batch * table.batch_stride + row * table.row_stride + pair * table.pair_stride;
    };
    switch_float<C, false>(type_, [&]<class T>(std::type_identity<T>) {
      angle = {load_value(static_cast<const T*>(cos_.data) + offset(cos_)),
               load_value(static_cast<const T*>(sin_.data) + offset(sin_))};
    });
    return angle;
  }

 private:
  Positions positions_;
  AngleTable cos_;
  AngleTable sin_;
  int64_t rows_;
  DType type_;
};

/// Carries up to `Capacity` frequencies by value, so that a captured launch needs no other memory.
template <int Capacity>
class PhaseAngles {
 public:
  PhaseAngles(const Phases& phases, int64_t pairs, const Positions& positions)
      : positions_(positions), amplitude_(phases.amplitude) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const uint64_t section = phases.position_axes != nullptr ? phases.position_axes[pair] : 0;
      turns_[pair] = (phases.turns[pair] & ~kSectionBits) | section;
    }
    sections_ = phases.position_axes != nullptr;
  }

  [[nodiscard]] bool shared_by_batches() const { return positions_.batch_stride == 0; }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Angle<C> at(int64_t batch, int64_t token, int64_t pair) const {
    return at_offset<C>(batch * positions_.batch_stride + token * positions_.token_stride, pair);
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Angle<C> at_offset(int64_t offset, int64_t pair) const {
    const uint64_t turns = turns_[pair];
    if (sections_) offset += static_cast<int64_t>(turns & kSectionBits) * positions_.section_stride;
    const uint64_t phase = turns * static_cast<uint64_t>(load_index(positions_.array, offset));
    Angle<C> angle;
    if constexpr (std::is_same_v<C, double>) {
      sincospi(static_cast<double>(static_cast<int64_t>(phase)) * 0x1p-63, &angle.sin, &angle.cos);
    } else {
      sincospif(static_cast<float>(static_cast<std::int32_t>(phase >> 32)) * 0x1p-31F, &angle.sin, &angle.cos);
    }
    const auto amplitude = static_cast<C>(amplitude_);
    return {angle.cos * amplitude, angle.sin * amplitude};
  }

 private:
  /// A pair's section replaces its frequency's last bits, which are under 1e-9 of a turn at position 2^31.
  static constexpr uint64_t kSectionBits = 3;

  Positions positions_;
  double amplitude_;
  bool sections_;
  uint64_t turns_[Capacity]{};
};

}  // namespace eaves::cuda
