#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "support/safetensors.hpp"

namespace stagecraft::test {

enum class packing : std::uint8_t { gptq, gptq_v2, awq, pack, bytes, fp8 };

/// A random matrix "m.weight", which is written one code at a time as a layout's description has it.
struct packed_example {
  packing layout = packing::gptq;
  int bits = 4;
  int rows = 16;
  int columns = 64;
  int group = 32;
  int block_rows = 1;
  bool shuffled = false;

  std::vector<int> group_of = {};
  std::vector<std::uint8_t> codes = {};

  [[nodiscard]] int groups() const { return (columns + group - 1) / group; }
  [[nodiscard]] unsigned code(int row, int column) const { return codes[(row * columns) + column]; }
  [[nodiscard]] float scale(int row, int index) const {
    const int block = row / block_rows;
    return 1.0F + (block * 64) + (index / 4.0F);
  }
  [[nodiscard]] unsigned zero(int row, int index) const {
    return layout == packing::fp8 ? 0 : ((row / block_rows * 7) + (index * 11)) % (1 << bits);
  }

  packed_example& randomise(std::mt19937& random) {
    codes.resize(std::size_t{1} * rows * columns);
    for (std::uint8_t& value : codes) value = random() % (1U << bits);
    for (int column = 0; column < columns; ++column) group_of.push_back(column / group);
    if (shuffled) std::ranges::shuffle(group_of, random);
    return *this;
  }

  [[nodiscard]] nlohmann::json settings() const {
    if (layout == packing::awq) return {{"quant_method", "awq"}, {"group_size", group}};
    if (layout == packing::fp8) return {{"quant_method", "fp8"}, {"weight_block_size", {block_rows, group}}};
    if (layout == packing::gptq || layout == packing::gptq_v2) {
      return {{"quant_method", "gptq"},
              {"bits", bits},
              {"group_size", group},
              {"checkpoint_format", layout == packing::gptq ? "gptq" : "gptq_v2"}};
    }
    const nlohmann::json weights{{"num_bits", bits}, {"group_size", group}, {"symmetric", false}};
    return {{"quant_method", "compressed-tensors"},
            {"config_groups", {{"only", {{"targets", {"Linear"}}, {"weights", weights}}}}}};
  }

  [[nodiscard]] raw_tensors tensors() const {
    const values each_code = [&](int row, int column) { return code(row, column); };
    const values each_zero = [&](int row, int index) { return zero(row, index); };
    const raw_tensor g_idx = tensor_of("I32", {columns}, group_of);
    switch (layout) {
      case packing::gptq:
      case packing::gptq_v2:
        return {{"m.qweight", words(each_code, columns, false, true)},
                {"m.qzeros", words(each_zero, groups(), true, true, layout == packing::gptq ? 1 : 0)},
                {"m.scales", scales(true)},
                {"m.g_idx", g_idx}};
      case packing::awq:
        return {{"m.qweight", words(each_code, columns, true, true)},
                {"m.qzeros", words(each_zero, groups(), true, true)},
                {"m.scales", scales(true)}};
      case packing::pack:
        return {{"m.weight_packed", words(each_code, columns, false, false)},
                {"m.weight_zero_point", words(each_zero, groups(), true, false)},
                {"m.weight_scale", scales(false)},
                {"m.weight_shape", tensor_of("I64", {2}, std::vector<std::int64_t>{rows, columns})},
                {"m.weight_g_idx", g_idx}};
      case packing::bytes:
        return {{"m.weight", signed_bytes(each_code, columns)},
                {"m.weight_zero_point", signed_bytes(each_zero, groups())},
                {"m.weight_scale", scales(false)},
                {"m.weight_g_idx", g_idx}};
      default:
        return {{"m.weight", tensor_of("F8_E4M3", {rows, columns}, codes)},
                {"m.weight_scale_inv", scales(false)}};
    }
  }

 private:
  using values = std::function<unsigned(int, int)>;

  template <class Item>
  static raw_tensor tensor_of(const char* dtype, const std::vector<std::int64_t>& shape,
                              const std::vector<Item>& items) {
    return {dtype, shape, {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)}};
  }

  /// `less` is taken from each value, borrowing from the next as GPTQModel does.
  [[nodiscard]] raw_tensor words(const values& value, int count, bool along_rows, bool transposed,
                                 unsigned less = 0) const {
    constexpr std::array awq_order{0, 2, 4, 6, 1, 3, 5, 7};
    const int per_word = 32 / bits;
    const int height = along_rows ? (rows + per_word - 1) / per_word : rows;
    const int width = along_rows ? count : (count + per_word - 1) / per_word;
    std::vector<std::uint32_t> all(std::size_t{1} * height * width);
    for (int i = 0; i < height * width; ++i) {
      for (int place = 0; place < per_word; ++place) {
        const int within = layout == packing::awq ? awq_order.at(place) : place;
        const int row = along_rows ? (i / width * per_word) + within : i / width;
        const int column = along_rows ? i % width : (i % width * per_word) + within;
        if (row < rows && column < count)
          all[transposed ? (i % width * height) + (i / width) : i] += (value(row, column) - less)
                                                                      << (place * bits);
      }
    }
    return tensor_of("I32", {transposed ? width : height, transposed ? height : width}, all);
  }

  [[nodiscard]] raw_tensor signed_bytes(const values& value, int count) const {
    std::vector<std::int8_t> all(std::size_t{1} * rows * count);
    for (int i = 0; i < rows * count; ++i)
      all[i] = static_cast<std::int8_t>(value(i / count, i % count) - (1 << (bits - 1)));
    return tensor_of("I8", {rows, count}, all);
  }

  [[nodiscard]] raw_tensor scales(bool transposed) const {
    const int height = (rows + block_rows - 1) / block_rows;
    std::vector<float> all(std::size_t{1} * height * groups());
    for (int i = 0; i < height * groups(); ++i)
      all[i] = transposed ? scale(i % height, i / height) : scale(i / groups() * block_rows, i % groups());
    return f32_tensor({transposed ? groups() : height, transposed ? height : groups()}, all);
  }
};

}  // namespace stagecraft::test
