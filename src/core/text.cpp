#include "core/text.h"

#include <array>
#include <charconv>

namespace eaves {

std::string_view name_of(DType type) {
  constexpr std::array kNames{"float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
                              "bool",          "int32",       "int64",   "bytes1",   "bytes2",  "bytes4",
                              "bytes8",        "bytes16",     "uint8",   "int8"};
  const auto index = static_cast<std::size_t>(type);
  return index < kNames.size() ? kNames[index] : "unknown";
}

void spell(std::string& message, std::string_view words) { message += words; }
void spell(std::string& message, int value) { message += std::to_string(value); }
void spell(std::string& message, std::int64_t value) { message += std::to_string(value); }
void spell(std::string& message, DType type) { message += name_of(type); }

void spell(std::string& message, double value) {
  std::array<char, 32> digits{};
  message.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
}

void spell(std::string& message, Device device) {
  message += device.kind == Device::Kind::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

void spell(std::string& message, const Dims& dims) {
  message += '(';
  for (int axis = 0; axis < dims.size(); ++axis) {
    if (axis > 0) message += ", ";
    spell(message, dims[axis]);
  }
  message += dims.size() == 1 ? ",)" : ")";
}

std::string complaint(std::string_view operation, std::string_view argument, std::string_view expected,
                      std::string_view got) {
  return text(operation, ": ", argument, " must ", expected, ", got ", got);
}

}  // namespace eaves
