#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api_error.hpp"

namespace cli {

/// Reads a body without keeping it, and throws at what would be costly to keep.
class json_screen final : public nlohmann::json_sax<json> {
 public:
  static constexpr std::size_t max_depth = 48;
  static constexpr int max_members = 2048;  ///< An ordered object finds each key by a scan.
  static constexpr int max_values = 1 << 20;

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }

  bool start_array(std::size_t /*size*/) override {
    members_.push_back(0);
    stagecraft::require(members_.size() <= max_depth, "the JSON nests deeper than the limit of {} levels",
                        max_depth);
    return count();
  }

  bool end_array() override {
    members_.pop_back();
    return true;
  }

  bool key(string_t& /*name*/) override {
    stagecraft::require(++members_.back() <= max_members, "a JSON object has more than {} members",
                        max_members);
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const json::exception& /*problem*/) override {
    stagecraft::fail("the JSON is malformed at byte {}", position);
  }

 private:
  bool count() {
    stagecraft::require(++values_ <= max_values, "the JSON has more than {} values", max_values);
    return true;
  }

  std::vector<int> members_;
  int values_ = 0;
};

inline json parse_screened(std::string_view text) {
  json_screen screen;
  json::sax_parse(text, &screen);
  return json::parse(text);
}

/// The members of a JSON object, which must outlive it. Null counts as absent, and errors name the member.
class fields {
 public:
  fields(const json& object, std::string path) : object_(&object), path_(std::move(path)) {
    if (!object.is_object())
      throw api_error(400, (path_.empty() ? "the body" : path_) + " must be an object", path_);
  }

  [[nodiscard]] std::string path_of(std::string_view key) const {
    return fmt::format("{}{}{:.100}", path_, path_.empty() ? "" : ".", key);
  }

  void expect(bool condition, std::string_view key, std::string_view otherwise) const {
    if (!condition) throw api_error(400, fmt::format("{} {}", path_of(key), otherwise), path_of(key));
  }

  const json* find(const std::string& key) {
    read_.insert(key);
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  const json& at(const std::string& key) {
    expect(find(key) != nullptr, key, "is missing");
    return *find(key);
  }

  fields section(const std::string& key) { return {at(key), path_of(key)}; }

  /// Empty if it is absent.
  const json::array_t& list(const std::string& key, std::size_t most = json_screen::max_values) {
    static const json::array_t none;
    if (find(key) == nullptr) return none;
    expect(at(key).is_array() && at(key).size() <= most, key,
           fmt::format("must be an array of at most {}", most));
    return at(key).get_ref<const json::array_t&>();
  }

  std::string text(const std::string& key) { return text(key, at(key)); }
  [[nodiscard]] std::string text(std::string_view key, const json& value) const {
    expect(value.is_string(), key, "must be a string");
    return value.get<std::string>();
  }

  bool flag(const std::string& key, bool fallback = false) {
    expect(find(key) == nullptr || at(key).is_boolean(), key, "must be true or false");
    return find(key) == nullptr ? fallback : at(key).get<bool>();
  }

  template <class Number>
  [[nodiscard]] Number number(std::string_view key, const json& value, Number least, Number most) const {
    const double given = value.is_number() ? value.get<double>() : NAN;
    if (!(given >= least && given <= most) || (std::integral<Number> && given != std::floor(given)))
      expect(false, key,
             fmt::format("must be a {}number from {} to {}", std::integral<Number> ? "whole " : "", least,
                         most));
    return static_cast<Number>(given);
  }

  template <class Number>
  std::optional<Number> number(const std::string& key, Number least,
                               Number most = std::numeric_limits<Number>::max()) {
    return find(key) == nullptr ? std::nullopt : std::optional(number(key, at(key), least, most));
  }

  /// Runs `work`, and blames any error on the member.
  auto blaming(std::string_view key, const auto& work) const {
    try {
      return work();
    } catch (const api_error&) {
      throw;
    } catch (const stagecraft::error& problem) {
      throw api_error(400, fmt::format("{}: {}", path_of(key), problem.what()), path_of(key));
    }
  }

  void refuse_unread() const {
    for (auto member = object_->begin(); member != object_->end(); ++member)
      expect(member->is_null() || read_.contains(member.key()), member.key(), "is not supported");
  }

 private:
  const json* object_;
  std::string path_;
  std::set<std::string> read_;
};

}  // namespace cli
