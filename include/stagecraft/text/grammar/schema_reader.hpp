#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/text/grammar/number_range.hpp"
#include "stagecraft/text/grammar/pattern_reader.hpp"

namespace stagecraft::detail::grammars {

/// Turns a JSON Schema into a rule for texts that it accepts; docs/structured-output.md says which of them.
class schema_reader {
 public:
  using json = nlohmann::ordered_json;
  static constexpr std::size_t max_pattern_bytes = 1 << 16;

  static rule_id read(grammar& rules, const json& schema) {
    require_shallow(schema, 0);
    schema_reader reader(rules, schema);
    const rule_id whole = reader.refer("#", "#");
    while (!reader.pending_.empty()) {
      const target next = std::move(reader.pending_.back());
      reader.pending_.pop_back();
      rules.define(next.declared, reader.value(*next.schema, next.path));
    }
    return whole;
  }

 private:
  struct target {
    rule_id declared;
    const json* schema;
    std::string path;
  };

  schema_reader(grammar& rules, const json& root) : rules_(rules), root_(root) {
    rules_.define(anything_, typed(json::object(), "#"));
  }

  static void require_shallow(const json& data, int depth) {
    require(depth <= max_nesting, "the schema nests deeper than the limit of {} levels", max_nesting);
    if (!data.is_structured()) return;
    for (const json& inner : data) require_shallow(inner, depth + 1);
  }

  static void expect(bool condition, const std::string& path, std::string_view key,
                     std::string_view otherwise) {
    require(condition, "the schema's \"{:.100}\" at {:.200} {}", key, path, otherwise);
  }

  static bool is_among(std::string_view words, std::string_view word) {
    return word.find(' ') == std::string_view::npos &&
           fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
  }

  /// Refuses every keyword but `known` and those that assert nothing.
  static void allow_only(const json& schema, const std::string& path, std::string_view known,
                         std::string_view beside = "") {
    constexpr std::string_view remarks =
        "$schema $comment $defs definitions title description default examples deprecated readOnly writeOnly";
    for (auto entry = schema.begin(); entry != schema.end(); ++entry) {
      const std::string& key = entry.key();
      expect(is_among(known, key) || is_among(remarks, key) || (key == "$id" && path == "#"), path, key,
             beside.empty() ? "is not supported" : fmt::format("is not supported beside \"{}\"", beside));
    }
  }

  /// Null if it is absent.
  static const json* member(const json& schema, const std::string& path, const char* key,
                            json::value_t type) {
    const auto found = schema.find(key);
    if (found == schema.end()) return nullptr;
    expect(found->type() == type, path, key, fmt::format("should be of type {}", json(type).type_name()));
    return &*found;
  }

  static int count(const json& schema, const std::string& path, const char* key, int fallback) {
    if (!schema.contains(key)) return fallback;
    const double given = schema[key].is_number() ? schema[key].get<double>() : -1;
    expect(given >= 0 && given == std::floor(given), path, key, "should be a whole number from 0 up");
    return static_cast<int>(std::min<double>(given, unbounded));
  }

  rule_id refer(const std::string& reference, const std::string& path) {
    expect(reference == "#" || reference.starts_with("#/"), path, "$ref",
           "is supported only as a JSON pointer within the schema");
    const auto [known, is_new] = references_.try_emplace(reference);
    if (!is_new) return known->second;
    const json* schema = nullptr;
    try {
      schema = &root_.at(json::json_pointer(reference.substr(1)));
    } catch (const json::exception&) {
      expect(false, path, "$ref", fmt::format("points to nothing: {:.100}", reference));
    }
    pending_.push_back({known->second = rules_.declare(), schema, reference.substr(0, 200)});
    return known->second;
  }

  rule_id value(const json& schema, const std::string& path) {
    require(++visits_ <= max_rules, "the schema is too large: it has more than {} parts", max_rules);
    if (schema.is_boolean()) return schema.get<bool>() ? anything_ : grammar::nothing;
    require(schema.is_object(), "the schema at {:.200} should be an object, got {}", path,
            schema.type_name());
    if (const json* reference = member(schema, path, "$ref", json::value_t::string)) {
      allow_only(schema, path, "$ref", "$ref");
      return refer(reference->get<std::string>(), path);
    }
    for (const char* key : std::initializer_list<const char*>{"anyOf", "allOf", "oneOf"}) {
      const json* arms = member(schema, path, key, json::value_t::array);
      if (arms == nullptr) continue;
      expect(key == std::string_view("anyOf") || arms->size() == 1, path, key,
             "is supported only with one schema");
      allow_only(schema, path, key, key);
      return rules_.choice(values(*arms, path + "/" + key));
    }
    if (schema.contains("const") || schema.contains("enum")) return listed(schema, path);
    allow_only(schema, path,
               "type properties required additionalProperties items prefixItems minItems maxItems minLength "
               "maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum");
    return typed(schema, path);
  }

  std::vector<rule_id> values(const json& schemas, const std::string& path) {
    std::vector<rule_id> read;
    for (const json& schema : schemas) read.push_back(value(schema, fmt::format("{}/{}", path, read.size())));
    return read;
  }

  rule_id value_at(const json& schema, const std::string& path, const char* key) {
    return schema.contains(key) ? value(schema[key], path + "/" + key) : anything_;
  }

  static std::set<std::string> types_of(const json& schema, const std::string& path) {
    if (!schema.contains("type")) return {"null", "boolean", "number", "string", "array", "object"};
    std::set<std::string> types;
    for (const json& name : schema["type"]) {  // A lone value iterates over itself.
      expect(name.is_string() &&
                 is_among("null boolean integer number string array object", name.get<std::string>()),
             path, "type", "names an unknown type");
      types.insert(name.get<std::string>());
    }
    return types;
  }

  rule_id listed(const json& schema, const std::string& path) {
    const json* list = member(schema, path, "enum", json::value_t::array);
    allow_only(schema, path, list != nullptr ? "type enum" : "type const",
               list != nullptr ? "enum" : "const");
    const std::set<std::string> types = types_of(schema, path);
    std::vector<rule_id> arms;
    for (const json& one : list != nullptr ? *list : json::array({schema["const"]})) {
      const bool is_whole = one.is_number() && one.get<double>() == std::floor(one.get<double>());
      if (types.contains(one.type_name()) || (is_whole && types.contains("integer")))
        arms.push_back(rules_.literal(one.dump()));
    }
    return rules_.choice(std::move(arms));
  }

  rule_id typed(const json& schema, const std::string& path) {
    std::vector<rule_id> arms;
    for (const std::string& type : types_of(schema, path)) {
      if (type == "null") arms.push_back(pattern("null"));
      if (type == "boolean") arms.push_back(pattern("true|false"));
      if (type == "integer" || type == "number") arms.push_back(number(schema, path, type == "integer"));
      if (type == "string") arms.push_back(rules_.sequence({quote_, text(schema, path), quote_}));
      if (type == "array") arms.push_back(enclosed("[", items(schema, path), "]"));
      if (type == "object") arms.push_back(enclosed("{", members(schema, path), "}"));
    }
    return rules_.choice(std::move(arms));
  }

  rule_id pattern(const std::string& source, pattern_reader::speller spell = spell_utf8) {
    const auto [known, is_new] = patterns_.try_emplace({source, spell == spell_json});
    if (!is_new) return known->second;
    pattern_bytes_ += source.size();
    require(pattern_bytes_ <= max_pattern_bytes, "the patterns have more than {} bytes in all",
            max_pattern_bytes);
    return known->second = pattern_reader::read(rules_, source, spell);
  }

  rule_id number(const json& schema, const std::string& path, bool whole) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    // The bound, times `sign`, from below.
    const auto bound = [&](const char* key, double sign, bool exclusive) {
      if (!schema.contains(key)) return -infinity;
      expect(schema[key].is_number(), path, key, "should be a number");
      const double given = sign * schema[key].get<double>();
      return exclusive ? std::nextafter(given, infinity) : given;
    };
    double least = std::max(bound("minimum", 1, false), bound("exclusiveMinimum", 1, true));
    double most = -std::max(bound("maximum", -1, false), bound("exclusiveMaximum", -1, true));
    if (const json* format = member(schema, path, "format", json::value_t::string)) {
      const auto name = format->get<std::string>();
      expect(is_among("int32 int64 float double", name) || types_of(schema, path).contains("string"), path,
             "format", fmt::format("is \"{:.100}\", which is not supported", name));
      if (name == "int32") {
        least = std::max<double>(least, std::numeric_limits<std::int32_t>::min());
        most = std::min<double>(most, std::numeric_limits<std::int32_t>::max());
      }
    }
    if (std::isinf(least) && std::isinf(most))
      return pattern(whole ? R"(0|-?[1-9]\d{0,17})" : R"(-?(0|[1-9]\d{0,17})(\.\d{1,17})?([eE][+-]?\d\d?)?)");
    const auto [known, is_new] = ranges_.try_emplace({{least, most}, whole});
    if (is_new) known->second = numbers_between(rules_, least, most, whole);
    return known->second;
  }

  /// Empty for one that is unknown.
  static std::string pattern_of_format(std::string_view name) {
    std::string date =
        R"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)"
        R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)";
    std::string time = R"(([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    if (name == "date") return date;
    if (name == "time") return time;
    if (name == "date-time") return "(" + date + ")T" + time;
    if (name == "uuid") return "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    if (name == "ipv4") return octet + R"((\.)" + octet + "){3}";
    return name == "email"
               ? R"([\w+-]{1,20}(\.[\w+-]{1,20}){0,2}@([a-z0-9]{1,20}(-[a-z0-9]{1,20})?\.){1,3}[a-z]{2,12})"
               : "";
  }

  rule_id text(const json& schema, const std::string& path) {
    const json* format = member(schema, path, "format", json::value_t::string);
    const json* given = member(schema, path, "pattern", json::value_t::string);
    const int least = count(schema, path, "minLength", 0);
    const int most = count(schema, path, "maxLength", unbounded);
    if (format == nullptr && given == nullptr) return rules_.repeat(character_, least, most);
    const char* key = format != nullptr ? "format" : "pattern";
    expect(least == 0 && most == unbounded && (format == nullptr || given == nullptr), path, key,
           "is not supported beside another of format, pattern, minLength and maxLength");
    const auto source = schema[key].get<std::string>();
    expect(format == nullptr || !pattern_of_format(source).empty(), path, key,
           fmt::format("is \"{:.100}\", which is not supported", source));
    try {
      return pattern(format != nullptr ? pattern_of_format(source) : source, spell_json);
    } catch (const error& problem) {
      fail("the schema at {:.200}: {}", path, problem.what());
    }
  }

  /// What stands between two brackets.
  struct contents {
    rule_id some;
    bool may_be_none;
  };

  rule_id enclosed(std::string_view open, contents inside, std::string_view close) {
    const rule_id filled = rules_.sequence({space_, inside.some, space_});
    return rules_.sequence(
        {rules_.literal(open), inside.may_be_none ? rules_.optional(filled) : filled, rules_.literal(close)});
  }

  /// From one up to `most` of a part, with commas between them.
  rule_id list(rule_id part, int least, int most) {
    const int more = most == unbounded ? most : most - 1;
    return rules_.sequence(
        {part, rules_.repeat(rules_.sequence({comma_, part}), std::max(least - 1, 0), more)});
  }

  contents items(const json& schema, const std::string& path) {
    const int least = count(schema, path, "minItems", 0);
    const int most = count(schema, path, "maxItems", unbounded);
    const json* prefix = member(schema, path, "prefixItems", json::value_t::array);
    const std::vector<rule_id> first =
        prefix != nullptr ? values(*prefix, path + "/prefixItems") : std::vector<rule_id>();
    const auto fixed = static_cast<int>(first.size());
    rule_id rest =
        list(value_at(schema, path, "items"), least - fixed, most == unbounded ? most : most - fixed);
    for (int i = fixed; i-- > 0;) {
      const rule_id more = rules_.sequence({comma_, rest});
      rest = i < most ? rules_.sequence({first[i], i + 1 < least ? more : rules_.optional(more)})
                      : grammar::nothing;
    }
    return {rest, least == 0};
  }

  contents members(const json& schema, const std::string& path) {
    const rule_id other = value_at(schema, path, "additionalProperties");
    std::set<std::string> required;
    if (const json* names = member(schema, path, "required", json::value_t::array)) {
      for (const json& name : *names) {
        expect(name.is_string(), path, "required", "should hold only strings");
        required.insert(name.get<std::string>());
      }
    }
    std::vector<std::pair<rule_id, bool>> fields;  // With whether each is required.
    const auto add = [&](const std::string& name, rule_id content, bool is_required) {
      fields.emplace_back(rules_.sequence({rules_.literal(json(name).dump()), colon_, content}), is_required);
    };
    const bool may_be_none = required.empty();
    const json* properties = member(schema, path, "properties", json::value_t::object);
    if (properties == nullptr && may_be_none) {
      const rule_id name = rules_.repeat(character_, 0, unbounded);
      return {list(rules_.sequence({quote_, name, quote_, colon_, other}), 0, unbounded), true};
    }
    if (properties != nullptr) {
      for (auto entry = properties->begin(); entry != properties->end(); ++entry) {
        add(entry.key(), value(*entry, fmt::format("{:.200}/properties/{:.100}", path, entry.key())),
            required.erase(entry.key()) > 0);
      }
    }
    for (const std::string& name : required) add(name, other, true);

    rule_id some = grammar::nothing;  // One or more of the fields from here on.
    rule_id after = grammar::empty;   // What may follow the field before them.
    bool may_end = true;
    std::ranges::reverse(fields);
    for (const auto& [field, is_required] : fields) {
      const rule_id starting_here = rules_.sequence({field, after});
      some = is_required ? starting_here : rules_.choice({starting_here, some});
      may_end = may_end && !is_required;
      after = rules_.sequence({comma_, some});
      if (may_end) after = rules_.optional(after);
    }
    return {some, may_be_none};
  }

  grammar& rules_;
  const json& root_;
  std::map<std::string, rule_id> references_;
  std::map<std::pair<std::string, bool>, rule_id> patterns_;
  std::map<std::pair<std::pair<double, double>, bool>, rule_id> ranges_;
  std::vector<target> pending_;
  int visits_ = 0;
  std::size_t pattern_bytes_ = 0;
  rule_id anything_ = rules_.declare();
  rule_id quote_ = rules_.literal("\"");
  rule_id character_ = spell_json(rules_, complement({}));
  // Bounded, or a model could write white space for ever.
  rule_id space_ = pattern(R"( ?|\n[ \t]{0,24})");
  rule_id colon_ = pattern(": ?");
  rule_id comma_ = rules_.sequence({rules_.literal(","), space_});
};

}  // namespace stagecraft::detail::grammars
