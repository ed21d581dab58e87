// Usage: PROGRAM TARGET [GoogleTest's flags]. tests/README.md lists the targets and the settings.

#include <gtest/gtest.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cstdlib>
#include <exception>
#include <iostream>

#include "support/case.h"
#include "support/target.h"

namespace eaves::test {
namespace {

/// What CTest is told to report as skipped.
constexpr int kSkipped = 77;

Target* chosen = nullptr;

int run_on(std::string_view name) {
  const std::unique_ptr<Target> made = make_target(name);
  if (!made) {
    std::cout << "[  SKIPPED ] every test: this machine or build lacks the target " << name << '\n';
    return kSkipped;
  }
  chosen = made.get();
  if (const char* effort = std::getenv("EAVES_TEST_EFFORT")) made->traits.effort *= std::stod(effort);
  if (const char* elements = std::getenv("EAVES_TEST_ELEMENTS"))
    made->traits.max_elements = std::stoll(elements);
#ifdef __GLIBC__
  // Otherwise much of the time goes to page faults in the references' vectors.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
  print_case_on_crash();
  return RUN_ALL_TESTS();
}

}  // namespace

Target& target() { return *chosen; }

}  // namespace eaves::test

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  return eaves::test::run_on(argc == 2 ? argv[1] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
