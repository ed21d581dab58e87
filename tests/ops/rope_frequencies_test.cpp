#include "support/case.h"

namespace eaves::test {
namespace {

void expect_values(const RopeFrequencies& frequencies, const Values& values) {
  ASSERT_EQ(frequencies.values().size(), values.size());
  for (std::size_t i = 0; i < values.size(); ++i)
    EXPECT_NEAR(frequencies.values()[i], values[i], 1e-6 * values[i]);
}

TEST(RopeFrequencies, FollowTheirFormulas) {
  expect_values(RopeFrequencies(4, 500000), {1, 0.001414214});
  expect_values(RopeFrequencies::linear(4, 100, 4), {0.25, 0.025});
  expect_values(RopeFrequencies::dynamic(4, 100, 2, 1000, 500), {1, 0.1});
  expect_values(RopeFrequencies::dynamic(4, 100, 2, 1000, 2500), {1, 0.025});
  expect_values(RopeFrequencies::proportional(8, 10000, 0.5, 2), {0.5, 0.05, 0, 0});
}

TEST(RopeFrequencies, Llama3) {
  const auto frequencies = RopeFrequencies::llama3(
      128, 500000,
      {.factor = 8, .low_freq_factor = 1, .high_freq_factor = 4, .original_max_position_embeddings = 8192});
  EXPECT_EQ(frequencies.values()[0], 1);
  EXPECT_NEAR(frequencies.values()[32], 5.24846161e-4, 1e-12);
  EXPECT_NEAR(frequencies.values()[63], 3.06892599e-7, 1e-15);
}

TEST(RopeFrequencies, YarnWithoutTruncation) {
  const auto frequencies = RopeFrequencies::yarn(
      64, 150000, {.factor = 32, .original_max_position_embeddings = 4096, .truncate = false});
  EXPECT_NEAR(frequencies.values()[17], 1.29319e-4, 1e-9);
  EXPECT_NEAR(frequencies.amplitude(), 1.346573590, 1e-9);
}

TEST(RopeFrequencies, LongropeSwitchesPastTheOriginalLength) {
  const LongropeScaling scaling{
      .short_factor = {1, 2}, .long_factor = {4, 5}, .factor = 16, .original_max_position_embeddings = 256};
  expect_values(RopeFrequencies::longrope(4, 100, scaling, 256), {1, 0.05});
  expect_values(RopeFrequencies::longrope(4, 100, scaling, 257), {0.25, 0.02});
  EXPECT_NEAR(RopeFrequencies::longrope(4, 100, scaling, 1).amplitude(), std::sqrt(1.5), 1e-12);
}

TEST(RopeFrequencies, RefuseBadArguments) {
  EXPECT_THROW(RopeFrequencies(5), ValueError);
  EXPECT_THROW(RopeFrequencies(1026), ValueError);
  EXPECT_THROW(RopeFrequencies(4, -1), ValueError);
  EXPECT_THROW(RopeFrequencies::linear(4, 100, 0), ValueError);
  EXPECT_THROW(RopeFrequencies::from_values(Values{1, kNan}), ValueError);
  EXPECT_THROW(std::ignore = RopeFrequencies(8).with_sections({1, 1, 1}), ValueError);
}

}  // namespace
}  // namespace eaves::test
