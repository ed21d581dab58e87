#include <eaves/eaves.h>

#include <cmath>
#include <iostream>
#include <vector>

int main() {
  const std::vector<float> scores{0, std::log(3.0F)};
  std::vector<float> probabilities(2);
  eaves::softmax(scores, probabilities);
  std::cout << "eaves " << eaves::system_info().version << ": " << probabilities[1] << '\n';
  return std::abs(probabilities[1] - 0.75F) < 1e-6F ? 0 : 1;
}
