#pragma once

// What an operation sees of a row: a few of one thread's columns, in any operand, as the compute type.

#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/engine/rows/tile.cuh"

namespace eaves::cuda {

/// What is known at compile time of a job's operands: the type of all that are floats, and whether all their
/// quads are aligned. With `void`, both are found at run time, which takes half as many instructions again.
template <class T, bool Aligned = false>
struct Form {
  using Type = T;
  static constexpr bool kKnown = !std::is_void_v<T>;
  static constexpr bool kAligned = Aligned;
  static constexpr bool kHeld = false;
  /// Whether teams are known to be whole warps.
  static constexpr bool kWholeWarps = false;
  /// The operands that are known to be absent, a bit each.
  static constexpr unsigned kAbsent = 0;
};

/// The first operand is T in registers. The others are aligned in global memory, and T, f32 or boolean.
template <class T, unsigned Absent, bool WholeWarps>
struct HeldForm : Form<T, true> {
  static constexpr bool kHeld = true;
  static constexpr bool kWholeWarps = WholeWarps;
  static constexpr unsigned kAbsent = Absent;
};

template <class T, class C, std::size_t K>
EAVES_DEVICE Pack<T, kQuad> narrow_quad(const std::array<C, K>& values, int k) {
  return narrow<T>(Values<C, kQuad>{values[k], values[k + 1], values[k + 2], values[k + 3]});
}

/// Otherwise the compiler would keep what one pass widened of a held quad for the next, and spill.
template <class T>
EAVES_DEVICE void forget_widened(Pack<T, kQuad>& quad) {
#pragma unroll
  for (uint32_t& word : quad.word) asm volatile("" : "+r"(word));
}

/// Up to K columns, or with `Full` exactly K, numbered from 0 wherever the tree puts them in the row.
template <class C, int K, class Form, bool Full>
class Chunk {
 public:
  using Values = cuda::Values<C, K>;

  /// From column `first` of a row that starts at rows[array] in each operand. It has `count` columns, at least
  /// one, of which the first `visible` count.
  EAVES_DEVICE Chunk(const RowLaunch& launch, std::byte* const* rows, int first, int count, int visible,
                     const void* held = nullptr)
      : launch_(launch), rows_(rows), held_(held), first_(first), count_(Full ? K : count), visible_(visible) {}

  [[nodiscard]] EAVES_DEVICE bool has(int array) const {
    return (Form::kAbsent >> array & 1) == 0 && launch_.operands[array].mover != Mover::absent;
  }

  /// Calls body(k) for each column, and perhaps for some that the chunk lacks.
  template <class Body>
  EAVES_DEVICE void each(Body body) const {
    each_quad([&](int k) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) body(k + i);
    });
  }

  /// The same with body(k, value), which gets zero for a column that the chunk lacks. With `Bool`, the operand
  /// may be boolean, and `value` is then a bool.
  template <bool Bool = false, class Body>
  EAVES_DEVICE void visit(int array, Body body) const {
    if constexpr (Bool) {
      if (launch_.operands[array].type == DType::boolean) return visit_as<bool>(array, body);
    }
    with_type_of(array, [&]<class T>(std::type_identity<T>) { visit_as<T>(array, body); });
  }

  [[nodiscard]] EAVES_DEVICE Values read(int array) const {
    // ptxas takes an element that is not always set to be live from the kernel's start, and spills.
    Values values{};
    visit(array, [&](int k, C value) { values[k] = value; });
    return values;
  }

  /// Whether each() gives only columns that count.
  [[nodiscard]] EAVES_DEVICE bool is_whole() const {
    return Form::kHeld ? visible_ >= K : visible_ >= count_ && (Form::kAligned || count_ % kQuad == 0);
  }

  /// Puts `fill` for the columns that the chunk lacks, and for hidden ones, which hold anything.
  EAVES_DEVICE void hide(Values& values, C fill) const {
    if (is_whole()) return;
    each([&](int k) { values[k] = k < visible_ ? values[k] : fill; });
  }

  /// Rounds values as writing them to an operand would.
  EAVES_DEVICE void round_for(int array, Values& values) const {
    with_type_of(array, [&]<class T>(std::type_identity<T>) {
      each_quad([&](int k) {
        const auto quad = widen<C>(narrow_quad<T>(values, k));
#pragma unroll
        for (int i = 0; i < kQuad; ++i) values[k + i] = quad[i];
      });
    });
  }

  /// A result may take the first operand's place, so that one must not be read afterwards.
  EAVES_DEVICE void write(int array, const Values& values) const {
    with_type_of(array, [&]<class T>(std::type_identity<T>) {
      each_quad_of<T>(array, [&](auto aligned, int k, T* address) {
        if constexpr (aligned) {
          if (has_quad(k)) store(address, narrow_quad<T>(values, k));
        } else {
          store_some(address, narrow_quad<T>(values, k), 0, count_ - k);
        }
      });
    });
  }

 private:
  /// In registers every quad is computed, since a branch would keep the loads of the next from starting.
  [[nodiscard]] EAVES_DEVICE bool has_quad(int k) const { return !Form::kHeld || k == 0 || k < count_; }

  template <class Body>
  EAVES_DEVICE void with_type_of(int array, Body body) const {
    if constexpr (Form::kKnown) {
      if constexpr (Form::kHeld && kWidth<typename Form::Type> == 2) {
        if (array != 0 && launch_.operands[array].type == DType::f32) return body(std::type_identity<float>{});
      }
      body(std::type_identity<typename Form::Type>{});
    } else {
      switch_float<C, false>(launch_.operands[array].type, body);
    }
  }

  template <class Body>
  EAVES_DEVICE void each_quad(Body body) const {
#pragma unroll
    for (int k = 0; k < K; k += kQuad) {
      if (!Form::kHeld && k > 0 && count_ <= k) return;
      body(k);
    }
  }

  /// Calls body(aligned, k, address), in straight code for either kind of access.
  template <class T, class Body>
  EAVES_DEVICE void each_quad_of(int array, Body body) const {
    const auto walk = [&](auto aligned) {
      T* address = reinterpret_cast<T*>(rows_[array]) + first_;
      each_quad([&](int k) {
        body(aligned, k, address + k / kQuad * (Form::kWholeWarps ? kQuad * kWarp : launch_.quad_step));
      });
    };
    if constexpr (Form::kKnown) {
      walk(std::bool_constant<Form::kAligned>{});
    } else {
      launch_.operands[array].aligned_quads ? walk(std::true_type{}) : walk(std::false_type{});
    }
  }

  template <class T, class Body>
  EAVES_DEVICE void visit_as(int array, Body& body) const {
    each_quad_of<T>(array, [&](auto aligned, int k, const T* address) {
      Pack<T, kQuad> quad{};
      if (Form::kHeld && array == 0) {
        quad = static_cast<const Pack<T, kQuad>*>(held_)[k / kQuad];
      } else if (aligned && has_quad(k)) {
        quad = load<T, kQuad>(address);
      }
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const bool exists = i == 0 || k + i < count_;
        if constexpr (std::is_same_v<T, bool>) {
          body(k + i, aligned ? (quad.word[0] & 0xFFU << 8 * i) != 0 : exists && load_bits(address + i) != 0);
        } else {
          body(k + i, aligned ? widen<C>(quad)[i] : exists ? C{load_value(address + i)} : 0);
        }
      }
    });
  }

  const RowLaunch& launch_;
  std::byte* const* rows_;
  const void* held_;
  int first_;
  int count_;
  int visible_;
};

}  // namespace eaves::cuda
