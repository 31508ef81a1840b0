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
#include "json_screen.hpp"

namespace cli {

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
