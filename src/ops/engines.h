#pragma once

// The two engines that several operations share, entered once the arguments are checked.

#include <bit>
#include <cstdint>
#include <initializer_list>

#include "ops/call.h"
#include "problem/map.h"
#include "problem/move.h"

namespace eaves {

/// Runs a copy that has elements. Its axes may be in any order and direction, and its addresses need not be
/// multiples of its width.
void run_move(const Call& call, MoveProblem& problem);

/// Runs an elementwise operation whose inputs broadcast to the outputs' shape. Inputs may be absent.
void run_map(const Call& call, MapOp op, std::initializer_list<const Argument*> inputs,
             std::initializer_list<const Target*> outputs, const MapOptions& options = {});

inline constexpr Types kByteIntegers{DType::u8, DType::i8};

/// Whether a move may join the two types. bytes1 stands for u8 and i8 too, since `dtype_of` gives it for them.
inline bool moves_between(DType a, DType b) {
  return a == b || (a == DType::bytes1 && kByteIntegers.has(b)) || (b == DType::bytes1 && kByteIntegers.has(a));
}

inline void require_movable(const Argument& array, DType type) {
  if (!moves_between(array.type(), type)) array.require_type(type);
}

/// log2 of the widest element, up to 16 bytes, that divides the addresses and byte counts or-ed into `bits`.
inline int widest_shift(int64_t bits) { return std::countr_zero(static_cast<std::uint64_t>(bits) | 16U); }

inline int64_t address_bits(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

}  // namespace eaves
