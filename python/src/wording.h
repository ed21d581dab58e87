#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "library.h"

namespace eaves::python {

/// The name of a library's type, such as "int16".
std::string dtype_name(nb::handle dtype);

/// Puts the C++ library's refusals in the caller's terms. C++ knows some types only by their width, as
/// "bytes2", and blames an output for a type that Python's `dtype=` chose.
class Wording {
 public:
  void note_opaque(const char* name, nb::handle array, DType type) {
    opaque_.push_back({.name = name, .array = nb::borrow(array), .type = type});
  }
  void note_made_by_dtype(const char* name) {
    if (made_by_dtype_.empty()) made_by_dtype_ = name;
  }

  /// `message` reads "operation: argument must ...".
  [[nodiscard]] std::string reworded(std::string message) const;

 private:
  struct Opaque {
    std::string_view name;
    nb::object array;
    DType type;
  };

  std::vector<Opaque> opaque_;
  std::string_view made_by_dtype_;
};

}  // namespace eaves::python
