#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api_error.hpp"

namespace cli {

/// Builds a document within limits. An ordered object that grows copies all that it holds, at every level, so
/// each is made only once its members are known.
class json_screen final : public nlohmann::json_sax<json> {
 public:
  static constexpr std::size_t max_depth = 48;
  static constexpr std::size_t max_members = 2048;  ///< An ordered object finds each key by a scan.
  static constexpr int max_values = 1 << 20;

  json take() && { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t size) override { return start_array(size); }

  bool start_array(std::size_t /*size*/) override {
    stagecraft::require(open_.size() <= max_depth, "the JSON nests deeper than the limit of {} levels",
                        max_depth);
    open_.emplace_back();
    return true;
  }

  bool key(string_t& name) override {
    stagecraft::require(open_.back().keys.size() < max_members, "a JSON object has more than {} members",
                        max_members);
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() override { return add(close().values); }

  /// A key that comes again keeps its place and takes the later value.
  bool end_object() override {
    container read = close();
    json::object_t object;
    object.reserve(read.keys.size());
    std::map<std::string_view, json*> places;
    for (std::size_t i = 0; i < read.keys.size(); ++i) {
      json*& place = places[read.keys[i]];
      if (place == nullptr) place = &object.emplace_back(read.keys[i], nullptr).second;
      *place = std::move(read.values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const json::exception& problem) override {
    const std::string_view cause = problem.what();
    stagecraft::fail("the JSON is malformed at byte {}: {:.300}", position,
                     cause.substr(cause.find("] ") + 2));
  }

 private:
  struct container {
    std::vector<std::string> keys;
    json::array_t values;
  };

  container close() {
    container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  bool add(json value) {
    stagecraft::require(++values_ <= max_values, "the JSON has more than {} values", max_values);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  std::vector<container> open_ = std::vector<container>(1);
  int values_ = 0;
};

inline json parse_screened(std::string_view text) {
  json_screen screen;
  json::sax_parse(text, &screen);
  return std::move(screen).take();
}

}  // namespace cli
