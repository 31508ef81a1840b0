#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/checkpoint/pickle.hpp"
#include "stagecraft/checkpoint/stored_tensor.hpp"
#include "stagecraft/checkpoint/zip_directory.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// Finds the tensors in a state dict that `torch.save` wrote: a pickle whose tensors are views of storages.
/// These are members of a zip archive or, in the format before PyTorch 1.6, follow the pickle.
class torch_file {
 public:
  static constexpr std::size_t max_name_bytes = 1024;
  static constexpr std::size_t max_axes = 16;
  static constexpr std::size_t max_tensors = 100'000;

  /// Entries that are not tensors are left out.
  [[gnu::cold]] static std::vector<stored_tensor> list_tensors(const input_file& file) {
    const bool is_zip = file.size_bytes() >= 2 && file.read_text(0, 2) == "PK";
    ranges storages;
    file_range place{0, file.size_bytes()};
    if (is_zip) {
      storages = zip_directory::read(file);
      require(storages.contains("data.pkl"), "{} is a zip archive without a data.pkl", file.name());
      place = storages["data.pkl"];
      const file_range order = storages["byteorder"];  // Absent from older files.
      require(order.size_bytes == 0 || file.read_text(order.begin_bytes, 1) == "l", "{} is big-endian",
              file.name());
    }
    const std::string bytes =
        file.read_text(place.begin_bytes, std::min<std::uint64_t>(place.size_bytes, pickle::max_bytes));
    torch_file reader(file, bytes, storages);
    return reader.read_tensors(is_zip ? reader.read_state() : reader.read_legacy());
  }

 private:
  using kind = pickle::kind;
  using value = pickle::value;
  using ranges = std::map<std::string, file_range>;

  struct storage_type {
    std::string_view name, dtype;
    std::uint64_t element_bytes;
  };

  struct storage {
    std::string key;
    const storage_type* type;
  };

  torch_file(const input_file& file, std::string_view bytes, ranges& storages)
      : file_(&file), pickle_(bytes, file.name()), storages_(&storages) {}

  void check(bool condition, const char* expected) const {
    require(condition, "{} is not a state dict that torch.save wrote: expected {}", file_->name(), expected);
  }

  [[nodiscard]] const value& at(std::int64_t index) const { return pickle_.values()[index]; }

  [[nodiscard]] const value& as(std::int64_t index, kind type, const char* expected) const {
    check(at(index).type == type, expected);
    return at(index);
  }

  [[nodiscard]] std::string_view name_at(pickle::index index) const {
    const std::string_view name = as(index, kind::text, "a name").text;
    require(name.size() <= max_name_bytes, "{} has a name of more than {} bytes", file_->name(),
            max_name_bytes);
    return name;
  }

  [[nodiscard]] std::int64_t count_at(pickle::index index) const {
    check(at(index).type == kind::integer && at(index).number >= 0, "a whole number from 0 up");
    return at(index).number;
  }

  [[nodiscard]] std::vector<std::int64_t> counts_at(pickle::index index) const {
    const auto& items = as(index, kind::sequence, "a shape or strides").items;
    require(items.size() <= max_axes, "{} has a tensor of more than {} axes", file_->name(), max_axes);
    std::vector<std::int64_t> counts(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) counts[i] = count_at(items[i]);
    return counts;
  }

  /// `base + count * size`, which must stay far from overflowing.
  [[nodiscard]] std::uint64_t advance(std::uint64_t base, std::uint64_t count, std::uint64_t size) const {
    constexpr std::uint64_t most = std::uint64_t{1} << 60U;
    check(base <= most && (size == 0 || count <= (most - base) / size), "sizes below 2^60");
    return base + (count * size);
  }

  [[nodiscard]] bool calls(const value& call, std::string_view function) const {
    return call.type == kind::call && at(call.number).type == kind::global &&
           at(call.number).text == function;
  }

  static const storage_type* storage_type_of(const value& global) {
    static constexpr std::array<storage_type, 12> types = {{{"FloatStorage", "F32", 4},
                                                            {"HalfStorage", "F16", 2},
                                                            {"BFloat16Storage", "BF16", 2},
                                                            {"DoubleStorage", "F64", 8},
                                                            {"LongStorage", "I64", 8},
                                                            {"IntStorage", "I32", 4},
                                                            {"ShortStorage", "I16", 2},
                                                            {"CharStorage", "I8", 1},
                                                            {"ByteStorage", "U8", 1},
                                                            {"BoolStorage", "BOOL", 1},
                                                            {"ComplexFloatStorage", "C64", 8},
                                                            {"ComplexDoubleStorage", "C128", 16}}};
    for (const storage_type& type : types) {
      if (global.module == "torch" && global.text == type.name) return &type;
    }
    return nullptr;
  }

  /// Reads the pickle of the state dict, which may name only what we know the meaning of.
  [[gnu::cold]] pickle::index read_state() {
    const pickle::index state = pickle_.read();
    for (const value& each : pickle_.values()) {
      require(each.type != kind::global || storage_type_of(each) != nullptr ||
                  (each.module == "collections" && each.text == "OrderedDict") ||
                  (each.module == "torch._utils" &&
                   (each.text == "_rebuild_tensor_v2" || each.text == "_rebuild_parameter")),
              "{} needs {}.{}, which is no part of a plain state dict; nothing in a checkpoint is ever run",
              file_->name(), each.module.substr(0, 100), each.text.substr(0, 100));
    }
    return state;
  }

  /// A storage's id is ("storage", type, key, device, size), and in the legacy format a view that is None.
  [[gnu::cold]] [[nodiscard]] storage storage_of(const value& persistent) const {
    const auto& id = as(persistent.number, kind::sequence, "a storage's id").items;
    check((id.size() == 5 || (id.size() == 6 && at(id[5]).type == kind::none)) &&
              at(id[0]).text == "storage" && storage_type_of(at(id[1])) != nullptr,
          "a whole storage");
    return {std::string("data/").append(name_at(id[2])), storage_type_of(at(id[1]))};
  }

  /// Five pickles: a magic number, a version, a description of the system, the state dict and the storages'
  /// keys. Then comes each storage, behind its count of elements.
  [[gnu::cold]] pickle::index read_legacy() {
    check(at(pickle_.read()).text == "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19",
          "a zip archive or a magic number");
    check(count_at(pickle_.read()) == 1001, "version 1001");
    pickle_.read();  // The data is little-endian on every system.
    const pickle::index state = read_state();
    for (const value& each : pickle_.values()) {
      if (each.type != kind::persistent) continue;
      const storage found = storage_of(each);
      (*storages_)[found.key].size_bytes = found.type->element_bytes;  // Of one element, until it is placed.
    }
    const auto& keys = as(pickle_.read(), kind::sequence, "the storages' keys").items;
    check(keys.size() == storages_->size(), "a key for each storage");
    std::uint64_t end = pickle_.bytes_read();
    for (const pickle::index key : keys) {
      file_range& range = (*storages_)[std::string("data/").append(name_at(key))];
      check(range.begin_bytes == 0 && range.size_bytes != 0, "a key for each storage");
      std::uint64_t count = 0;
      range.begin_bytes = end + sizeof count;
      if (range.begin_bytes <= file_->size_bytes())
        file_->read(end, std::as_writable_bytes(std::span(&count, 1)));
      end = advance(range.begin_bytes, count, range.size_bytes);
      range.size_bytes = end - range.begin_bytes;
      require(end <= file_->size_bytes(), "{} is cut short: it has {} bytes, and needs at least {}",
              file_->name(), file_->size_bytes(), end);
    }
    return state;
  }

  [[gnu::cold]] [[nodiscard]] std::vector<stored_tensor> read_tensors(pickle::index state) const {
    check(at(state).type == kind::mapping || calls(at(state), "OrderedDict"), "a dict of tensors");
    const auto& items = at(state).items;
    std::vector<stored_tensor> tensors;
    for (std::size_t i = 0; i < items.size(); i += 2) {
      const value* entry = &at(items[i + 1]);
      if (calls(*entry, "_rebuild_parameter") && !at(entry->arguments).items.empty())
        entry = &at(at(entry->arguments).items[0]);
      if (!calls(*entry, "_rebuild_tensor_v2")) continue;
      require(tensors.size() < max_tensors, "{} has more than {} tensors", file_->name(), max_tensors);
      tensors.emplace_back().name = name_at(items[i]);
      locate(tensors.back(), at(entry->arguments).items);
    }
    check(!tensors.empty(), "a dict of tensors");
    return tensors;
  }

  /// The arguments are the storage, an offset, the shape, the strides, two that do not matter, and sometimes
  /// flags that negate or conjugate the values.
  [[gnu::cold]] void locate(stored_tensor& tensor, const std::vector<pickle::index>& arguments) const {
    check(arguments.size() == 6 || (arguments.size() == 7 && at(arguments[6]).items.empty()),
          "tensors without flags");
    const auto [key, type] = storage_of(as(arguments[0], kind::persistent, "a storage"));
    tensor.dtype = type->dtype;
    tensor.shape = counts_at(arguments[2]);
    tensor.strides = counts_at(arguments[3]);
    check(tensor.shape.size() == tensor.strides.size(), "a stride for each axis");

    std::uint64_t count = 1;
    std::uint64_t spanned = 1;
    bool is_dense = true;
    for (std::size_t axis = tensor.shape.size(); axis-- > 0 && count != 0;) {
      const auto extent = static_cast<std::uint64_t>(tensor.shape[axis]);
      const auto stride = static_cast<std::uint64_t>(tensor.strides[axis]);
      is_dense = is_dense && (extent == 1 || stride == count);
      count = advance(0, count, extent);
      spanned = count == 0 ? 0 : advance(spanned, extent - 1, stride);
    }
    if (is_dense || count == 0) tensor.strides.clear();

    const auto found = storages_->find(key);
    require(found != storages_->end(), "{} lacks {}, the storage of tensor {}", file_->name(), key,
            tensor.name);
    const std::uint64_t begin = count == 0 ? 0 : advance(0, count_at(arguments[1]), type->element_bytes);
    const std::uint64_t end = advance(begin, spanned, type->element_bytes);
    require(end <= found->second.size_bytes, "{}: tensor {} reaches byte {} of a storage of {}",
            file_->name(), tensor.name, end, found->second.size_bytes);
    tensor.begin_bytes = found->second.begin_bytes + begin;
    tensor.end_bytes = found->second.begin_bytes + end;
  }

  const input_file* file_;
  pickle pickle_;
  ranges* storages_;  // By "data/" and the key.
};

}  // namespace stagecraft::detail
