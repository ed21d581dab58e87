#pragma once

// The two engines that several operations share, entered once the arguments are checked.

#include <bit>
#include <cstdint>

#include "ops/call.h"
#include "problem/map.h"
#include "problem/move.h"

namespace eaves {

/// Runs a copy that has elements. Its axes may be in any order and direction, and its addresses need not be
/// multiples of its width.
void run_move(const Call& call, MoveProblem& problem);

/// Runs an elementwise operation whose inputs broadcast to out.
void run_map(const Call& call, MapOp op, const Argument& a, const Argument& b, const Target& out,
             Factor alpha = {});

/// log2 of the widest element, up to 16 bytes, that divides the addresses and byte counts or-ed into `bits`.
inline int widest_shift(int64_t bits) { return std::countr_zero(static_cast<std::uint64_t>(bits) | 16U); }

inline int64_t address_bits(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

}  // namespace eaves
