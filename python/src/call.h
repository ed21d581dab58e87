#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "library.h"
#include "threads.h"
#include "wording.h"

namespace eaves::python {

using Argument = nb::handle;

/// An array that is written, and what the call returns for it.
struct Output : MutableView {
  nb::object object;
};

/// The result that an operation gives when the caller passes no `out`.
struct Result {
  /// Gives the device, and the type unless `type` or `dtype` does.
  const Input& like;
  Dims shape = like.shape();
  std::optional<DType> type = std::nullopt;
  /// The caller's `dtype=`, which an `out` must agree with.
  Argument dtype = Py_None;
  bool column_major = false;
};

/// One call from Python: turns its arguments into C++ values, allocates its results and runs it.
/// Every method refuses a bad argument with an error that names the operation and the argument.
class Call {
 public:
  /// A `guarded` call throws NeedsDispatcher on tensors that are more than their memory.
  Call(const char* operation, bool guarded) : operation_(operation), guarded_(guarded) {}

  Input input(const char* name, Argument value);
  std::optional<View> optional_input(const char* name, Argument value);
  /// A sequence of at least one array.
  std::vector<Input> inputs(const char* name, Argument value);
  Output in_place(const char* name, Argument value);
  /// `out`, or a new array if that is None.
  Output output(const char* name, Argument out, const Result& result);
  /// The parts of an `out` that is None or a tuple.
  template <std::size_t Count>
  std::array<Argument, Count> parts(Argument out) const {
    if (!out.is_none()) require_parts(out, Count);
    std::array<Argument, Count> found;
    for (std::size_t i = 0; i < Count; ++i) found[i] = out.is_none() ? out : PyTuple_GET_ITEM(out.ptr(), i);
    return found;
  }

  double number(const char* name, Argument value) const;
  std::int64_t integer(const char* name, Argument value) const;
  int axis(Argument value) const;
  Dims integers(const char* name, Argument value);
  bool flag(const char* name, Argument value) const;
  std::string_view text(const char* name, Argument value) const;
  Scalar scalar(const char* name, Argument value);
  std::optional<Scalar> optional_scalar(const char* name, Argument value);

  /// Types that C++ knows only by their width, such as int16 and uint16, must not mix in a move.
  void require_same_type(const char* name, nb::handle array, const Input& like) const;
  [[noreturn]] void bad_type(std::string_view name, std::string_view expected, Argument got) const;
  [[noreturn]] void bad_value(std::string_view name, std::string_view expected, Argument got) const;

  [[nodiscard]] const Wording& wording() const { return wording_; }

  /// Calls `work` with the Context of the arrays' library, and tells that library what was written.
  template <class Work>
  void run(const Work& work) {
    if (device_.kind == Device::Kind::cuda) {
      work(library_->context(device_));
    } else if (follow_torch_threads(); elements_ < kLongWork) {
      work(Context{});
    } else {
      const Unlocked unlocked;
      work(Context{});
    }
    for (const nb::handle array : written_) {
      if (array.is_valid()) library_->mark_written(array);
    }
  }

 private:
  /// Below so many elements, winning the GIL back can take longer than the work.
  static constexpr std::int64_t kLongWork = 1 << 15;

  void admit(const char* name, Argument value);
  void count(const MutableView& view);
  void require_parts(Argument out, std::size_t count) const;
  /// An array that is only `read` may be unaligned, and is then replaced with a copy.
  Imported import(const char* name, nb::handle array, bool read = false);
  /// `type` is the library's `dtype` in C++ terms, if that is known.
  Output allocate(const char* name, const Result& result, nb::handle dtype, std::optional<DType> type);
  nb::handle items(const char* name, std::string_view expected, Argument value);
  [[nodiscard]] std::string message(std::string_view name, std::string_view problem) const;

  const char* operation_;
  bool guarded_;
  Library* library_ = nullptr;
  Device device_;
  std::int64_t elements_ = 0;
  std::array<nb::handle, 8> written_;
  std::size_t written_count_ = 0;
  std::vector<nb::object> kept_;
  Wording wording_;
};

}  // namespace eaves::python
