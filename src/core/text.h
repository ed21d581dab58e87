#pragma once

// How values are spelled in error messages.

#include <cstdint>
#include <string>
#include <string_view>

#include "eaves/view.h"

namespace eaves {

void spell(std::string& message, std::string_view words);
void spell(std::string& message, int value);
void spell(std::string& message, std::int64_t value);
void spell(std::string& message, double value);
void spell(std::string& message, DType type);
void spell(std::string& message, Device device);
void spell(std::string& message, const Dims& dims);

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::string message;
  (spell(message, parts), ...);
  return message;
}

/// "operation: argument must <expected>, got <got>", the form of every complaint about an argument.
std::string complaint(std::string_view operation, std::string_view argument, std::string_view expected,
                      std::string_view got);

}  // namespace eaves
