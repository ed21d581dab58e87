#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/operand.h"
#include "core/overlap.h"
#include "core/text.h"

namespace eaves {

/// A set of element types.
class Types {
 public:
  constexpr Types(DType type) : bits_(bit(type)) {}
  constexpr Types(std::initializer_list<DType> types) {
    for (const DType type : types) bits_ |= bit(type);
  }
  [[nodiscard]] constexpr bool has(DType type) const { return (bits_ & bit(type)) != 0; }
  friend constexpr Types operator|(Types a, Types b) {
    a.bits_ |= b.bits_;
    return a;
  }

 private:
  static constexpr unsigned bit(DType type) { return 1U << static_cast<unsigned>(type); }
  unsigned bits_ = 0;
};

inline constexpr Types kFp8{DType::e4m3, DType::e5m2};
inline constexpr Types kHalves{DType::f16, DType::bf16};
inline constexpr Types kFloats = kHalves | Types{DType::f32, DType::f64};
inline constexpr Types kAnyFloats = kFp8 | kFloats;
inline constexpr Types kIndices{DType::i32, DType::i64};

inline constexpr Dims kNoAxes;

/// What messages call an argument, and its place if it is one of a list.
struct Name {
  Name(const char* word, int64_t index = -1) : word(word), index(index) {}
  const char* word;
  int64_t index;
};

void spell(std::string& message, Name name);

/// An array of one call: what Problems need of it, and the checks that it can fail. It refers to the shape and
/// strides of its view. An optional array that is absent has null data and zero strides, and passes every
/// check. Negative axes count from the end.
class Argument {
 public:
  Argument(const char* operation, Name name, const void* data, DType type, const Dims& shape,
           const Dims& strides)
      : operation_(operation),
        name_(name),
        data_(data),
        type_(type),
        bytes_(data, size_of(type), shape, strides) {}
  static Argument absent() {
    Argument nothing(nullptr, "", nullptr, DType::f32, kNoAxes, kNoAxes);
    nothing.bytes_.end = 0;
    return nothing;
  }

  [[nodiscard]] bool present() const { return operation_ != nullptr; }
  [[nodiscard]] bool empty() const { return bytes_.empty(); }
  [[nodiscard]] Name name() const { return name_; }
  [[nodiscard]] const void* data() const { return data_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] int width() const { return bytes_.width; }
  [[nodiscard]] Input input() const { return {.data = data_, .type = type_}; }
  [[nodiscard]] const Footprint& bytes() const { return bytes_; }
  [[nodiscard]] const Dims& shape() const { return *bytes_.shape; }
  [[nodiscard]] int rank() const { return shape().size(); }

  /// 1 for an axis that the array lacks.
  [[nodiscard]] int64_t size(int axis) const {
    const int place = place_of(axis);
    return place >= 0 && place < rank() ? shape()[place] : 1;
  }
  /// 0 along an axis that is missing or of size 1, which makes it broadcast.
  [[nodiscard]] int64_t stride(int axis) const {
    return size(axis) > 1 && !empty() ? (*bytes_.strides)[place_of(axis)] : 0;
  }
  /// For the axis that a kernel vectorises: 1 where no step is ever taken, which counts as contiguous.
  [[nodiscard]] int64_t run_stride(int axis = -1) const {
    return present() && (size(axis) <= 1 || empty()) ? 1 : stride(axis);
  }
  /// An element of an index array in host memory, by its last two axes.
  [[nodiscard]] int64_t index_at(int64_t row, int64_t column) const {
    const int64_t offset = (row * stride(-2)) + (column * stride(-1));
    return type_ == DType::i32 ? static_cast<const std::int32_t*>(data_)[offset]
                               : static_cast<const int64_t*>(data_)[offset];
  }

  void require_type(Types allowed) const {
    if (!allowed.has(type_) && present()) refuse_type(allowed);
  }
  void require_rank(int expected) const {
    if (rank() != expected && present()) refuse_rank("", expected);
  }
  void require_rank_at_least(int least) const {
    if (rank() < least && present()) refuse_rank("at least ", least);
  }
  void require_shape(const Dims& expected) const {
    if (shape() != expected && present()) refuse_shape(text("have shape ", expected));
  }
  /// The type and shape of another.
  void require_like(const Argument& other) const {
    require_type(other.type());
    require_shape(other.shape());
  }
  void require_broadcast_to(const Dims& target) const;

  /// Throws a ValueError saying that this argument must `expected`.
  [[noreturn]] void refuse(std::string_view expected, std::string_view got) const;
  [[noreturn]] void refuse_shape(std::string_view expected) const;

 private:
  [[nodiscard]] int place_of(int axis) const { return axis < 0 ? axis + rank() : axis; }
  [[noreturn]] void refuse_type(Types allowed) const;
  [[noreturn]] void refuse_rank(std::string_view qualifier, int expected) const;

  const char* operation_;
  Name name_;
  const void* data_;
  DType type_;
  Footprint bytes_;
};

/// An argument that is written, and so must not overlap itself.
class Target : public Argument {
 public:
  explicit Target(const Argument& argument);

  [[nodiscard]] void* address() const { return const_cast<void*>(data()); }
  [[nodiscard]] Output output() const { return {.data = address(), .type = type()}; }

  template <class... Others>
  void require_apart(const Others&... others) const {
    ((bytes().range_meets(others.bytes()) ? require_disjoint(others, "not overlap ") : void()), ...);
  }
  /// Lets this be exactly the input that it replaces.
  void require_apart_or_same(const Argument& input) const {
    if (bytes().range_meets(input.bytes()) && !coincide(bytes(), input.bytes())) {
      require_disjoint(input, "either be exactly or not overlap ");
    }
  }
  /// Lets this be exactly one of the first `slices` slices of a stack along an axis.
  void require_apart_or_slice(const Argument& stack, int axis, int64_t slices) const;

 private:
  void require_disjoint(const Argument& other, std::string_view expected) const;
};

/// An argument that may be a number instead, in which case it is absent.
struct ScalarArgument : Argument {
  double value = 1;

  [[nodiscard]] Factor factor() const { return {.value = value, .data = data()}; }
};

/// The shape without one axis, counted from the front.
Dims without(const Dims& shape, int axis);

/// The shape that a and b broadcast to, leaving out their last `ignored` axes.
Dims broadcast_shape(const Argument& a, const Argument& b, int ignored = 0);

}  // namespace eaves
