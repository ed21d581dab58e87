#pragma once

#include "cpu/engine/tile.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// A weight or a bias, which all rows share. An absent one is a number that changes nothing.
template <class C>
class Parameter {
 public:
  static Parameter weight(Input array, int64_t stride) { return {array, stride, kOne}; }
  static Parameter bias(Input array, int64_t stride) { return {array, stride, kZero}; }

  const C* read(const Tile<C>& tile, TileBuffer<C>& buffer) const {
    return buffer.read_once(tile, array_, {0, stride_});
  }

 private:
  static constexpr C kOne = 1;
  static constexpr C kZero = -0.0;

  Parameter(Input array, int64_t stride, const C& neutral)
      : array_(array.data != nullptr ? array : Input{&neutral, dtype_of<C>}), stride_(stride) {}

  Input array_;
  int64_t stride_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
