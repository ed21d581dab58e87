#include "wording.h"

namespace eaves::python {
namespace {

/// Replaces a run of whole words.
void replace(std::string& message, std::string_view words, std::string_view replacement) {
  const std::string sought = std::string(1, ' ').append(words);
  for (auto at = message.find(sought); at != std::string::npos; at = message.find(sought, at + 1)) {
    const std::size_t end = at + sought.size();
    if (end == message.size() || message[end] == ' ' || message[end] == ',') {
      message.replace(at + 1, words.size(), replacement);
      return;
    }
  }
}

}  // namespace

std::string dtype_name(nb::handle dtype) {
  const std::string name = printed(dtype);
  constexpr std::string_view kPrefix = "torch.";
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

std::string Wording::reworded(std::string message) const {
  // Arrays of one width may differ in type, so the one that is blamed has the first say.
  for (const bool blamed : {true, false}) {
    for (const Opaque& opaque : opaque_) {
      const std::string start = std::string(": ").append(opaque.name);
      const auto is_followed_by = [&](char next) { return message.find(start + next) == message.find(':'); };
      if (blamed == (is_followed_by(' ') || is_followed_by('['))) {
        replace(message, name_of(opaque.type), dtype_name(opaque.array.attr("dtype")));
      }
    }
  }
  if (!made_by_dtype_.empty())
    replace(message, std::string(made_by_dtype_) + " must have type", "dtype must be");
  return message;
}

}  // namespace eaves::python
