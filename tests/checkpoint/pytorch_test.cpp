#include "stagecraft/checkpoint/pytorch.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/open_checkpoint.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/pickles.hpp"
#include "support/safetensors.hpp"

namespace pytorch_test {

using namespace stagecraft;
using namespace stagecraft::test;
using testing::ElementsAre;

const std::filesystem::path saved = STAGECRAFT_SOURCE_DIR "/tests/checkpoint/fixtures/torch";

class pytorch : public testing::Test {
 protected:
  [[nodiscard]] pytorch_checkpoint open(const std::string& bytes) const {
    std::filesystem::remove(folder / "pytorch_model.bin");
    write_file(folder / "pytorch_model.bin", bytes);
    return pytorch_checkpoint(folder.path());
  }

  void expect_refused(const std::string& bytes, const char* cause) const {
    EXPECT_THAT([&] { static_cast<void>(open(bytes)); }, fails_with("pytorch_model.bin", cause));
  }

  temporary_folder folder;
  raw_tensors expected = read_tensors(safetensors_checkpoint::from_file(saved / "expected.safetensors"));
};

TEST_F(pytorch, reads_any_part_of_what_torch_saved) {
  std::mt19937 random(0);
  ASSERT_EQ(expected.size(), 13U);
  for (const char* file : {"zip.bin", "legacy.bin", "protocol4.bin", "zip64.bin"}) {
    const pytorch_checkpoint checkpoint = open(read_file(saved / file));
    EXPECT_EQ(checkpoint.names().size(), expected.size() + 2) << file;
    EXPECT_THAT([&] { return checkpoint.info("mask"); }, fails_with("mask is stored as BOOL"));
    std::string past(1, '\0');
    EXPECT_THAT([&] { checkpoint.read("repeated", 12, std::as_writable_bytes(std::span(past))); },
                fails_with("offset 12 of tensor repeated, which has 12"));
    for (const auto& [name, tensor] : expected) {
      EXPECT_EQ(read_tensor(checkpoint, name), tensor) << file << " " << name;
      for (int round = 0; round < 20; ++round) {
        const std::size_t offset = random() % (tensor.bytes.size() + 1);
        std::string part(random() % (tensor.bytes.size() - offset + 1), '\0');
        checkpoint.read(name, offset, std::as_writable_bytes(std::span(part)));
        EXPECT_EQ(part, tensor.bytes.substr(offset, part.size())) << file << " " << name;
      }
    }
  }
}

TEST_F(pytorch, reads_beyond_four_gibibytes_of_a_sparse_file) {
  // The archive moves behind a hole, and each of its offsets, which here all have 64 bits, moves with it.
  constexpr std::uint64_t hole_bytes = 5'000'000'000;
  std::string zip = read_file(saved / "zip64.bin");
  const auto move = [&](std::size_t at) {
    std::uint64_t offset = 0;
    std::memcpy(&offset, &zip[at], sizeof offset);
    zip.replace(at, sizeof offset, pickled::little_endian(offset + hole_bytes));
  };
  const std::size_t end_record = zip.find("PK\6\6");
  for (std::size_t at = zip.find("PK\1\2"); at != end_record;) {
    at = std::min(zip.find("PK\1\2", at + 1), end_record);
    move(at - 8);
  }
  move(end_record + 48);
  move(zip.find("PK\6\7") + 8);
  write_file(folder / "pytorch_model.bin", "PK");
  std::filesystem::resize_file(folder / "pytorch_model.bin", hole_bytes);
  std::ofstream(folder / "pytorch_model.bin", std::ios::app | std::ios::binary) << zip;
  EXPECT_EQ(read_tensor(pytorch_checkpoint(folder.path()), "view"), expected.at("view"));
}

TEST_F(pytorch, is_opened_in_shards_too_but_only_without_safetensors) {
  EXPECT_THAT([&] { open_checkpoint(folder.path()); }, fails_with("model.safetensors", "pytorch_model.bin"));
  std::filesystem::copy(saved, folder.path());
  write_file(folder / "pytorch_model.bin.index.json",
             R"({"weight_map": {"view": "zip.bin", "brain": "legacy.bin"}})");
  EXPECT_EQ(read_tensors(*open_checkpoint(folder.path())),
            (raw_tensors{{"view", expected.at("view")}, {"brain", expected.at("brain")}}));
  write_safetensors(folder / "model.safetensors", {{"other", f32_tensor({1}, {1})}});
  EXPECT_THAT(open_checkpoint(folder.path())->names(), ElementsAre("other"));
}

TEST_F(pytorch, a_pickle_that_names_code_is_refused) {
  const std::string path = (folder / "made").string();
  expect_refused(pickled::legacy_start + "cos\nmkdir\n" + pickled::text(path) + "\x85R.", "os.mkdir");
  expect_refused(pickled::legacy_start + pickled::text("os") + pickled::text("mkdir") + "\x93.", "os.mkdir");
  expect_refused(pickled::legacy_start + "cmine\nOrderedDict\n)R.", "mine.OrderedDict");
  expect_refused(pickled::legacy_start + "(ios\nmkdir\n.", "opcode 0x69");
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(pytorch, a_file_cut_anywhere_is_reported_as_cut) {
  for (const char* file : {"zip.bin", "legacy.bin"}) {
    const std::string whole = read_file(saved / file);
    for (std::size_t size = 0; size < whole.size(); size += 7)
      expect_refused(whole.substr(0, size), "cut short");
  }
}

TEST_F(pytorch, a_tensor_must_lie_inside_its_storage) {
  const auto file = [](std::int64_t offset, const std::vector<std::int64_t>& shape,
                       const std::vector<std::int64_t>& strides) {
    return pickled::legacy_start + "}" + pickled::text("w") +
           pickled::tensor("0", "Float", offset, shape, strides) + "s.]" + pickled::text("0") + "a." +
           pickled::little_endian(std::int64_t{4}) + f32_tensor({4}, {1, 2, 3, 4}).bytes;
  };
  EXPECT_THAT(read_floats(open(file(1, {2}, {2})), "w"), ElementsAre(2, 4));
  expect_refused(file(2, {2}, {2}), "tensor w reaches byte 20 of a storage of 16");
  expect_refused(file(0, {5}, {1}), "tensor w reaches byte 20");
  expect_refused(file(3, {2}, {-1}), "from 0 up");
  expect_refused(file(INT64_MAX, {1}, {1}), "below 2^60");
  expect_refused(file(0, {1LL << 32, 1LL << 32}, {0, 0}), "below 2^60");
  expect_refused(file(0, {2, 2}, {1}), "a stride for each axis");
  expect_refused(file(0, std::vector<std::int64_t>(17, 1), {}), "more than 16 axes");
}

TEST_F(pytorch, explains_other_files_and_keeps_to_its_limits) {
  expect_refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  expect_refused("<!DOCTYPE html>", "not a pickle that torch.save wrote");
  expect_refused("\x80\x02}.", "a zip archive or a magic number");
  expect_refused(pickled::legacy_start + "}.].", "a dict of tensors");
  expect_refused(pickled::legacy_start + "h\x05.", "an unknown memo");
  expect_refused(pickled::legacy_start + "N(\x85.", "too few values");
  expect_refused(pickled::legacy_start + "N" + std::string(3'000'000, '\x85'), "more than 2097152 values");
  expect_refused(pickled::legacy_start + pickled::text(std::string(1U << 24U, 'a')),
                 "limit of 16777216 bytes");
  expect_refused(pickled::legacy_file({{std::string(1025, 'a'), f32_tensor({1}, {1})}}),
                 "more than 1024 bytes");

  // The first member's method is at byte 10 of its entry in the directory.
  std::string zip = read_file(saved / "zip.bin");
  zip[zip.find("PK\1\2") + 10] = 8;
  expect_refused(zip, "data.pkl is compressed");
  zip = read_file(saved / "zip.bin");
  expect_refused(zip.replace(zip.find("little"), 3, "big"), "big-endian");
}

}  // namespace pytorch_test
