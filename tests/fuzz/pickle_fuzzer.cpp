#include "fuzz/harness.hpp"
#include "fuzz/read_tensors.hpp"
#include "stagecraft/checkpoint/pytorch.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return stagecraft::test::try_as_file(data, size, "pytorch_model.bin", [](const auto& folder) {
    stagecraft::test::read_every_tensor(stagecraft::pytorch_checkpoint(folder));
  });
}
