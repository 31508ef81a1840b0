#pragma once

#include <nlohmann/json.hpp>

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

template <class T>
concept config_value = std::same_as<T, bool> || std::same_as<T, int> || std::same_as<T, std::int64_t> ||
                       std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::string> ||
                       std::same_as<T, std::vector<std::string>> || std::same_as<T, std::vector<double>>;

/// A read-only JSON object, such as `config.json`, whose errors name the file, the key and the value.
/// A key that is null counts as absent. Copies and sections share one parsed document.
class config {
 public:
  static constexpr std::size_t max_bytes = std::size_t{16} << 20;
  static constexpr int max_depth = detail::max_json_depth;
  static constexpr int max_size = 1 << 30;

  /// Has no keys.
  config() = default;

  static config from_file(const std::filesystem::path& path) {
    return {detail::read_json_object(path, max_bytes), path.string()};
  }

  /// `origin` stands for the file's name in errors.
  static config from_text(std::string_view json, std::string origin) {
    auto object = detail::parse_json_object(json, origin, max_bytes);
    return {std::move(object), std::move(origin)};
  }

  /// A copy in which `key` holds `value`, and that errors call `origin`.
  [[nodiscard]] config with(const std::string& key, nlohmann::json value, std::string origin) const {
    nlohmann::json object = object_ != nullptr ? *object_ : nlohmann::json::object();
    object[key] = std::move(value);
    return {std::move(object), std::move(origin)};
  }

  [[nodiscard]] const std::string& origin() const { return origin_; }

  [[nodiscard]] bool empty() const { return object_ == nullptr || object_->empty(); }

  [[nodiscard]] bool has(std::string_view key) const { return find(key) != nullptr; }

  /// For the few keys whose null means "none", where absence means a default.
  [[nodiscard]] bool is_null(std::string_view key) const {
    return object_ != nullptr && !has(key) && object_->contains(std::string(key));
  }

  /// Whether the key holds anything but false or an empty list or object.
  [[nodiscard]] bool is_on(std::string_view key) const {
    return has(key) && (at(key).is_boolean() ? at(key).get<bool>() : !at(key).empty());
  }

  [[nodiscard]] bool is_text(std::string_view key) const { return has(key) && at(key).is_string(); }

  [[nodiscard]] std::string as_json(std::string_view key) const { return at(key).dump(); }

  /// Sorted.
  [[nodiscard]] std::vector<std::string> keys() const {
    std::vector<std::string> present;
    if (object_ == nullptr) return present;
    for (const auto& [key, value] : object_->get_ref<const nlohmann::json::object_t&>()) {
      if (!value.is_null()) present.push_back(key);
    }
    return present;
  }

  /// An integer may be written with a fraction of zero, as in `4096.0`.
  template <config_value T>
  [[nodiscard]] T get(std::string_view key) const {
    if constexpr (std::same_as<T, bool>) {
      if (!at(key).is_boolean()) reject(key, "true or false");
      return at(key).get<bool>();
    } else if constexpr (std::integral<T>) {
      return static_cast<T>(integer(key, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
    } else if constexpr (std::floating_point<T>) {
      return static_cast<T>(real(key, std::numeric_limits<T>::denorm_min(), std::numeric_limits<T>::max()));
    } else if constexpr (std::same_as<T, std::string>) {
      if (!at(key).is_string()) reject(key, "a string");
      return at(key).get<std::string>();
    } else if constexpr (std::same_as<T, std::vector<double>>) {
      if (!at(key).is_array()) reject(key, "a list of numbers");
      T numbers;
      for (const auto& value : at(key)) {
        if (!value.is_number()) reject(key, "a list of numbers");
        numbers.push_back(value.template get<double>());
      }
      return numbers;
    } else {
      return strings(key);
    }
  }

  /// The fallback stands in for an absent key, never for a wrong value.
  template <config_value T>
  [[nodiscard]] T get(std::string_view key, T fallback) const {
    return has(key) ? get<T>(key) : std::move(fallback);
  }

  [[nodiscard]] std::string get(std::string_view key, const char* fallback) const {
    return get<std::string>(key, fallback);
  }

  /// A dimension or a count, from 1 to `max_size`.
  [[nodiscard]] int size(std::string_view key) const { return static_cast<int>(integer(key, 1, max_size)); }

  [[nodiscard]] int size(std::string_view key, int fallback) const { return has(key) ? size(key) : fallback; }

  /// The object under `key`; empty when the key is absent.
  [[nodiscard]] config section(std::string_view key) const {
    config inner;
    inner.origin_ = origin_;
    inner.key_prefix_ = fmt::format("{}{}.", key_prefix_, key);
    if (const auto* value = find(key)) {
      if (!value->is_object()) reject(key, "an object");
      inner.object_ = {object_, value};
    }
    return inner;
  }

  /// One id or a list of ids; empty when the key is absent.
  [[nodiscard]] std::vector<token_id> token_ids(std::string_view key) const {
    std::vector<token_id> ids;
    const auto append = [&](const nlohmann::json& value) {
      const auto id = whole_number(value);
      if (!id || *id < 0 || !std::in_range<token_id>(*id)) reject(key, "a token id or a list of token ids");
      ids.push_back(static_cast<token_id>(*id));
    };
    if (!has(key)) return ids;
    if (at(key).is_array()) {
      for (const auto& value : at(key)) append(value);
    } else {
      append(at(key));
    }
    return ids;
  }

  /// Throws "FILE: KEY is VALUE; expected EXPECTED", for a check that only the caller can make.
  [[noreturn]] void reject(std::string_view key, std::string_view expected) const {
    fail("{}: {}{} is {}; expected {}", origin_, key_prefix_, key,
         has(key) ? detail::json_excerpt(at(key)) : "absent", expected);
  }

 private:
  config(nlohmann::json object, std::string origin)
      : object_(std::make_shared<const nlohmann::json>(std::move(object))), origin_(std::move(origin)) {}

  static std::optional<std::int64_t> whole_number(const nlohmann::json& value) {
    if (value.is_number_unsigned() && !std::in_range<std::int64_t>(value.get<std::uint64_t>())) return {};
    if (value.is_number_integer()) return value.get<std::int64_t>();
    if (!value.is_number()) return {};
    // From 2^53 up, a double may differ from the digits that were written.
    const auto number = value.get<double>();
    if (std::abs(number) >= 0x1p53 || number != std::trunc(number)) return {};
    return static_cast<std::int64_t>(number);
  }

  [[nodiscard]] const nlohmann::json* find(std::string_view key) const {
    if (object_ == nullptr) return nullptr;
    const auto found = object_->find(std::string(key));
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  [[nodiscard]] const nlohmann::json& at(std::string_view key) const {
    const auto* value = find(key);
    if (value == nullptr) fail("{}: {}{} is missing", origin_, key_prefix_, key);
    return *value;
  }

  [[nodiscard]] std::int64_t integer(std::string_view key, std::int64_t lowest, std::int64_t highest) const {
    const auto number = whole_number(at(key));
    if (!number || *number < lowest || *number > highest) {
      reject(key, fmt::format("a whole number from {} to {}", lowest, highest));
    }
    return *number;
  }

  [[nodiscard]] double real(std::string_view key, double smallest, double largest) const {
    if (!at(key).is_number()) reject(key, "a number");
    const auto number = at(key).get<double>();
    if (number != 0 && (std::abs(number) < smallest || std::abs(number) > largest)) {
      reject(key, fmt::format("0 or a magnitude from {:.2g} to {:.2g}", smallest, largest));
    }
    return number;
  }

  [[nodiscard]] std::vector<std::string> strings(std::string_view key) const {
    if (!at(key).is_array()) reject(key, "a list of strings");
    std::vector<std::string> items;
    for (const auto& item : at(key)) {
      if (!item.is_string()) reject(key, "a list of strings");
      items.push_back(item.get<std::string>());
    }
    return items;
  }

  std::shared_ptr<const nlohmann::json> object_;
  std::string origin_ = "config";
  std::string key_prefix_;
};

}  // namespace stagecraft
