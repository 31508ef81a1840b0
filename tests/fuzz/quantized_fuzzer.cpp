#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/quantized_checkpoint.hpp"
#include "stagecraft/checkpoint/safetensors_header.hpp"

namespace {

using namespace stagecraft;

/// Tensors that a config's "tensors" describes as NAME: [DTYPE, SHAPE], so that a changed shape is still a
/// valid checkpoint. Shapes and group indices take their values from `data`, in turn; the others repeat it.
class described_tensors final : public tensor_source {
 public:
  described_tensors(const config& file, std::string_view data) {
    std::size_t taken = 0;
    const config tensors = file.section("tensors");
    for (const std::string& name : tensors.keys()) {
      const nlohmann::json entry = nlohmann::json::parse(tensors.as_json(name));
      require(entry.is_array() && entry.size() == 2 && entry[0].is_string(), "no tensor");
      auto& [about, bytes] = tensors_[name];
      about = {entry[0], detail::read_counts({{"shape", entry[1]}}, "shape", name)};
      std::int64_t size = detail::dtype_bits(about.dtype).value_or(0) / 8;
      for (const std::int64_t extent : about.shape) {
        require(extent <= most_bytes && size * extent <= most_bytes, "too large");
        size *= extent;
      }
      const bool is_index = name.ends_with("shape") || name.ends_with("g_idx");
      bytes.resize(size);
      for (std::size_t i = 0; i < bytes.size() && !data.empty(); ++i)
        bytes[i] = data[(is_index ? taken++ : i) % data.size()];
    }
  }

  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> all;
    all.reserve(tensors_.size());
    for (const auto& tensor : tensors_) all.push_back(tensor.first);
    return all;
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return tensors_.contains(name); }

  [[nodiscard]] raw_tensor_info raw_info(const std::string& name) const override {
    require(contains(name), "no tensor named {}", name);
    return tensors_.at(name).first;
  }

  [[nodiscard]] tensor_info info(const std::string& name) const override {
    const raw_tensor_info about = raw_info(name);
    for (const element_type type : {element_type::f32, element_type::bf16, element_type::f16}) {
      if (raw_tensor_info::of({type, {}}).dtype == about.dtype) return {type, about.shape};
    }
    fail("{} holds no floats", name);
  }

  /// A read outside a tensor is a finding, though a file would refuse it.
  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const std::string& stored = tensors_.at(name).second;
    if (offset_bytes > stored.size() || bytes.size() > stored.size() - offset_bytes)
      throw std::out_of_range(name);
    std::ranges::copy(std::as_bytes(std::span(stored)).subspan(offset_bytes, bytes.size()), bytes.begin());
  }

 private:
  static constexpr std::int64_t most_bytes = 1 << 16;

  std::map<std::string, std::pair<raw_tensor_info, std::string>> tensors_;
};

/// Any rectangle of the codes must stand for the values that the whole matrix has there.
void read_matrix(const tensor_source& source, const std::string& name, std::mt19937& random) {
  const tensor_info about = source.info(name);
  std::vector<float> values(about.size_bytes() / sizeof(float));
  source.read(name, 0, std::as_writable_bytes(std::span(values)));
  const std::optional<matrix_coding> coded = source.coding(name);
  if (!coded) return;
  const auto below = [&](std::int64_t end) { return static_cast<int>(random() % end); };
  const int group = std::max(coded->coding.group, 1);
  const int top = below(about.shape[0]);
  const int left = below(about.shape[1]) / group * group;
  coded_rows codes = coded->coding.shape(1 + below(about.shape[0] - top), 1 + below(about.shape[1] - left));
  std::vector<float> room(ceil_div(codes.bytes(), sizeof(float)));
  codes = codes.placed_at(room.data());
  source.read_codes(name, top, left, codes);
  std::vector<float> line(codes.columns);
  for (int row = 0; row < codes.rows; ++row) {
    decode_row(*coded->coding.format, codes, row, line.data());
    for (int i = 0; i < codes.columns; ++i) {
      const int column = coded->order.empty() ? left + i : coded->order.at(left + i);
      const float whole = values.at(((top + row) * about.shape[1]) + column);
      if (line[i] != whole && !(std::isnan(line[i]) && std::isnan(whole))) throw std::logic_error(name);
    }
  }
}

}  // namespace

// The input is a config, a zero byte, and the tensors' data.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view text = input.substr(0, input.find('\0'));
  const config file = config::from_text(text, "config");
  const described_tensors stored(file, input.substr(std::min(text.size() + 1, size)));
  const quantized_checkpoint source(stored, file);
  std::mt19937 random(size);
  for (const std::string& name : source.names()) {
    if (source.is_quantized(name)) read_matrix(source, name, random);
  }
  return 0;
} catch (const stagecraft::error&) {
  return 0;
}
