#pragma once

#include <optional>
#include <string_view>

#include "core/argument.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "eaves/error.h"

namespace eaves {

/// One call of an operation. It admits arguments that are on its device, and runs the Problem there.
class Call {
 public:
  Call(const char* operation, Device device, const Context& context)
      : operation_(operation), device_(device), context_(context) {}

  [[nodiscard]] bool on_cpu() const { return device_.kind == Device::Kind::cpu; }

  template <class Void>
  [[nodiscard]] Argument input(Name name, const BasicView<Void>& view) const {
    require_device(name, view.device());
    return {operation_, name, view.data(), view.dtype(), view.shape(), view.strides()};
  }
  template <class Void>
  [[nodiscard]] Argument input(Name name, const std::optional<BasicView<Void>>& view) const {
    return view ? input(name, *view) : Argument::absent();
  }
  template <class MaybeMutableView>
  [[nodiscard]] Target output(Name name, const MaybeMutableView& view) const {
    return Target(input(name, view));
  }

  [[nodiscard]] ScalarArgument scalar(Name name, const Scalar& scalar, DType compute) const {
    if (scalar.data() == nullptr) return {Argument::absent(), scalar.value()};
    require_device(name, scalar.device());
    const Argument element(operation_, name, scalar.data(), scalar.dtype(), kNoAxes, kNoAxes);
    element.require_type(compute);
    return {element};
  }

  /// An axis of an array of this rank, counted from the front.
  [[nodiscard]] int axis(Name name, int64_t value, int rank) const {
    if (value < -rank || value >= rank) refuse(name, text("be from ", -rank, " to ", rank - 1), text(value));
    return static_cast<int>(value < 0 ? value + rank : value);
  }

  void require_at_least(Name name, int64_t value, int64_t least) const {
    if (value < least) refuse(name, text("be at least ", least), text(value));
  }

  [[noreturn]] void refuse(Name name, std::string_view expected, std::string_view got) const {
    throw ValueError(complaint(operation_, text(name), expected, got));
  }

  template <class Problem>
  void run(const Problem& problem) const {
    if (on_cpu()) {
      cpu::run(problem);
    } else {
      cuda::run(problem, cuda::Queue(device_, context_));
    }
  }

 private:
  void require_device(Name name, Device device) const {
    if (device != device_) refuse(name, text("be on device ", device_, " with the other arrays"), text(device));
  }

  const char* operation_;
  Device device_;
  Context context_;
};

}  // namespace eaves
