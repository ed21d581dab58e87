#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>

#include "eaves/eaves.h"
#include "support/array.h"
#include "support/draws.h"
#include "support/target.h"

namespace eaves::test {

/// Exact results, and how far the arithmetic before the final rounding may stray from each.
struct Expected {
  Values values;
  Values slack;

  explicit Expected(int64_t count) : values(count), slack(count) {}
};

/// One call of an operation with its arrays. A failure prints all of them, and the seed.
class Case : public Draws {
 public:
  Case() = default;
  explicit Case(int seed);

  template <class T>
  T note(const std::string& name, T value) {
    if constexpr (std::is_same_v<T, Shape>) {
      notes_ += "  " + name + ": " + text_of(value) + "\n";
    } else {
      notes_ += "  " + name + ": " + testing::PrintToString(value) + "\n";
    }
    return value;
  }

  /// Random elements, with NaN in the gaps and nothing after the last. Strides may be zero.
  Array input(const std::string& name, DType type, const Shape& shape);
  /// An input with these elements.
  Array given(const std::string& name, DType type, const Shape& shape, const Values& values);
  /// NaN, with guard bytes around it and in its gaps.
  Array output(const std::string& name, DType type, const Shape& shape);
  /// An output with random elements.
  Array in_out(const std::string& name, DType type, const Shape& shape);
  Array in_out(const std::string& name, DType type, const Shape& shape, const Values& values);
  /// The value as a number or, as often, as an array on the device.
  Scalar scalar(const std::string& name, DType type, double value);

  /// Runs the work, and checks that only outputs changed. Some cases run twice, and must repeat their bits.
  void run(const Work& work);

  /// Each element must be the correct rounding of some value within the slack. NaN matches only NaN.
  void expect_within(const Array& array, const Expected& expected);
  void expect(const Array& array, const Values& values, double slack = 0);
  void expect_bits(const Array& array, const Bytes& bits);

  /// The work must throw this error, whose message starts with these words, and write nothing.
  template <class Refusal = ValueError>
  void expect_refusal(const std::string& start, const Work& work) {
    expect_error(start, work,
                 [](const Error& error) { return dynamic_cast<const Refusal*>(&error) != nullptr; });
  }

  [[nodiscard]] bool failed() const { return failed_; }
  void fail(const std::string& what);

 private:
  struct Owned {
    std::string name;
    std::shared_ptr<Buffer> buffer;
  };

  Array make(const std::string& name, DType type, Layout layout, bool guarded);
  void randomize(const Array& array);
  void upload();
  std::vector<Bytes> download();
  void expect_error(const std::string& start, const Work& work, bool (*is_right_kind)(const Error&));

  std::string notes_;
  std::vector<Owned> buffers_;
  bool other_way_ = false;
  bool repeat_ = true;
  bool failed_ = false;
};

/// Runs about so many seeded cases, scaled by the target's effort, and stops after a few failures.
void for_cases(int count, const std::function<void(Case&)>& body);

/// Makes a crash print the case that was running.
void print_case_on_crash();

inline std::optional<View> in(const std::optional<Array>& array) {
  return array ? std::optional(array->in()) : std::nullopt;
}

inline std::optional<MutableView> out(const std::optional<Array>& array) {
  return array ? std::optional(array->out()) : std::nullopt;
}

/// first, first + 1, ...
Values counting(int64_t count, double first = 0);

}  // namespace eaves::test
