#include "stagecraft/checkpoint/safetensors.hpp"

#include "fuzz/harness.hpp"
#include "fuzz/read_tensors.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return stagecraft::test::try_as_file(data, size, "model.safetensors", [](const auto& folder) {
    stagecraft::test::read_every_tensor(stagecraft::safetensors_checkpoint(folder));
  });
}
