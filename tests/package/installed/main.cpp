#include <iostream>

#include "refusal.hpp"

std::string complete(const std::string& folder, const std::string& prompt);
std::string nvcc_refusal(const std::string& folder);
std::string nvcc_complete(const std::string& folder, const std::string& prompt);

int main(int /*argc*/, char** argv) try {
  std::cout << complete(argv[1], argv[2]) << '\n';
  // Whatever the order of linking, a file has the GPU's back end only if nvcc compiled it.
  if (refusal(argv[1]) != "the cuda back end is not in this build") std::cout << refusal(argv[1]) << '\n';
#ifdef HAS_CUDA
  if (!nvcc_refusal(argv[1]).starts_with("GPU 1000 cannot be used"))
    std::cout << nvcc_refusal(argv[1]) << '\n';
  if (nvcc_complete(argv[1], argv[2]) != complete(argv[1], argv[2])) std::cout << "nvcc's text differs\n";
#endif
} catch (const std::exception& problem) {
  std::cout << problem.what();
  return 1;
}
