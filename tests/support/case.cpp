#include "support/case.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iomanip>
#include <numeric>
#include <sstream>

namespace eaves::test {
namespace {

constexpr int kGuardBytes = 256;
constexpr std::byte kGuard{0xA5};
/// A NaN in every float type.
constexpr std::byte kPoison{0xFF};
constexpr int kFailuresShown = 3;

std::string running_case;

void print_running_case(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, running_case.data(), running_case.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

std::string index_text(int64_t index, const Shape& shape) {
  Shape place = shape;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    place[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return text_of(place);
}

bool matches(DType type, double got, double exact, double slack) {
  if (std::isnan(exact)) return std::isnan(got);
  if (std::isinf(exact)) return got == rounded(type, exact);
  return got == rounded(type, exact) ||
         (got >= rounded(type, exact - slack) && got <= rounded(type, exact + slack));
}

int64_t first_difference(const Bytes& a, const Bytes& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

/// FNV-1a, so that tests with the same seeds draw different cases.
std::uint64_t mixed_with_test_name(int seed) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::uint64_t hash = seed;
  for (const unsigned char letter : std::string(test.test_suite_name()) + test.name()) {
    hash = (hash ^ letter) * 0x100000001B3;
  }
  return hash;
}

}  // namespace

Case::Case(int seed)
    : Draws(mixed_with_test_name(seed)),
      notes_("  EAVES_TEST_SEED=" + std::to_string(seed) + "\n"),
      other_way_(seed % 3 == 1),
      repeat_(seed % 4 == 0) {}

Array Case::make(const std::string& name, DType type, Layout layout, bool guarded) {
  const int width = size_of(type);
  const int guard = guarded ? kGuardBytes / width : 0;
  layout.origin += guard;
  int64_t end = layout.origin;
  if (count_of(layout.shape) > 0) {
    for (std::size_t axis = 0; axis < layout.shape.size(); ++axis) {
      end += (layout.shape[axis] - 1) * std::max<int64_t>(layout.strides[axis], 0);
    }
    ++end;
  }
  const std::size_t bytes = (end + guard) * width;
  const auto buffer = std::make_shared<Buffer>(Buffer{.host = Bytes(bytes, guarded ? kGuard : kPoison),
                                                      .memory = target().allocate(bytes),
                                                      .writable = {},
                                                      .width = width});
  buffers_.push_back({name, buffer});
  Array array(name, type, std::move(layout), buffer);
  notes_ += "  " + array.description() + "\n";
  return array;
}

void Case::randomize(const Array& array) {
  if (is_float(array.type())) return fill_normal(array);
  if (array.type() == DType::boolean) return fill_from(array, {0, 1, 1});
  fill_bits(array);
}

Array Case::input(const std::string& name, DType type, const Shape& shape) {
  Array array = make(name, type, layout(shape, true), false);
  randomize(array);
  return array;
}

Array Case::given(const std::string& name, DType type, const Shape& shape, const Values& values) {
  Array array = make(name, type, layout(shape, false), false);
  array.assign(values);
  return array;
}

Array Case::output(const std::string& name, DType type, const Shape& shape) {
  Array array = make(name, type, layout(shape, false), true);
  array.assign_bits(Bytes(array.size() * size_of(type), kPoison));
  return array;
}

Array Case::in_out(const std::string& name, DType type, const Shape& shape) {
  Array array = make(name, type, layout(shape, false), true);
  randomize(array);
  return array;
}

Array Case::in_out(const std::string& name, DType type, const Shape& shape, const Values& values) {
  Array array = make(name, type, layout(shape, false), true);
  array.assign(values);
  return array;
}

Scalar Case::scalar(const std::string& name, DType type, double value) {
  note(name, value);
  return chance(0.5) ? Scalar(value) : Scalar(given(name, type, {}, {value}).in());
}

void Case::upload() {
  running_case = "The case that was running:\n" + notes_;
  for (const auto& [name, buffer] : buffers_) {
    buffer->writable.clear();
    if (!buffer->host.empty())
      target().transfer(buffer->memory.get(), buffer->host.data(), buffer->host.size());
  }
}

std::vector<Bytes> Case::download() {
  std::vector<Bytes> images;
  for (const auto& [name, buffer] : buffers_) {
    Bytes& image = images.emplace_back(buffer->host.size());
    if (!image.empty()) target().transfer(image.data(), buffer->memory.get(), image.size());
  }
  return images;
}

void Case::run(const Work& work) {
  std::vector<Bytes> images;
  try {
    upload();
    target().run(work, other_way_);
    images = download();
    if (repeat_) {
      upload();
      target().run(work, !other_way_);
      if (download() != images) fail("A second run, on other threads or in another order, gave other bits.");
    }
  } catch (const std::exception& error) {
    return fail(std::string("It threw: ") + error.what());
  }
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    Buffer& buffer = *buffers_[i].buffer;
    for (const Layout& part : buffer.writable) copy_elements(part, buffer.width, images[i], buffer.host);
    if (buffer.host == images[i]) continue;
    const int64_t origin = buffer.writable.empty() ? 0 : buffer.writable[0].origin;
    fail("It wrote outside its outputs, in the buffer of " + buffers_[i].name + " at offset " +
         std::to_string(first_difference(buffer.host, images[i]) / buffer.width - origin) + ".");
  }
}

void Case::expect_within(const Array& array, const Expected& expected) {
  const Values got = array.values();
  if (got.size() != expected.values.size()) return fail("The reference has another size than " + array.name());
  int64_t wrong = 0;
  std::ostringstream report;
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    if (matches(array.type(), got[i], expected.values[i], expected.slack[i]) || ++wrong > kFailuresShown)
      continue;
    report << array.name() << index_text(i, array.shape()) << " is " << std::setprecision(17) << got[i]
           << ", not " << expected.values[i] << " within " << std::setprecision(2) << expected.slack[i]
           << ".\n";
  }
  if (wrong > 0)
    fail(report.str() + std::to_string(wrong) + " of " + std::to_string(got.size()) + " are wrong.");
}

void Case::expect(const Array& array, const Values& values, double slack) {
  Expected expected(0);
  expected.values = values;
  expected.slack.assign(values.size(), slack);
  expect_within(array, expected);
}

void Case::expect_bits(const Array& array, const Bytes& bits) {
  const Bytes got = array.bits();
  if (got == bits) return;
  const int64_t index = first_difference(got, bits) / size_of(array.type());
  fail("The first element with the wrong bits is " + array.name() + index_text(index, array.shape()) + ".");
}

void Case::expect_error(const std::string& start, const Work& work, bool (*is_right_kind)(const Error&)) {
  failed_ = false;
  upload();
  try {
    target().run(work, false);
    fail("Nothing was thrown, where \"" + start + "\" was due.");
  } catch (const Error& error) {
    if (!is_right_kind(error) || !std::string_view(error.what()).starts_with(start)) {
      fail("Where \"" + start + "\" was due, this other error or kind of error came: " + error.what());
    }
  }
  const std::vector<Bytes> images = download();
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    if (images[i] != buffers_[i].buffer->host) fail("A refused call wrote to " + buffers_[i].name + ".");
  }
}

void Case::fail(const std::string& what) {
  if (!std::exchange(failed_, true)) ADD_FAILURE() << what << "\n" << notes_;
}

void for_cases(int count, const std::function<void(Case&)>& body) {
  const char* only = std::getenv("EAVES_TEST_SEED");
  const int first = only != nullptr ? std::stoi(only) : 0;
  const int last = only != nullptr ? first + 1 : static_cast<int>(std::ceil(count * target().traits.effort));
  for (int seed = first, failures = 0; seed < last && failures < kFailuresShown; ++seed) {
    Case drawn(seed);
    body(drawn);
    failures += drawn.failed() ? 1 : 0;
  }
}

void print_case_on_crash() {
  for (const int signal : {SIGABRT, SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    // A sanitizer's handler says more, and ends in SIGABRT.
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    if (current.sa_handler == SIG_DFL) std::signal(signal, print_running_case);
  }
}

Values counting(int64_t count, double first) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

}  // namespace eaves::test
