#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/string_list.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"

namespace stagecraft::detail::tokenizing {

inline constexpr std::size_t max_tokenizer_bytes = std::size_t{1} << 28U;

/// `tokenizer.json`, with its two large tables kept out of the JSON tree. Other formats are read into it too.
struct tokenizer_file {
  json settings;  ///< `model.vocab`, if an object, and `model.merges`, if an array, are left empty.
  string_list spellings;
  std::vector<token_id> ids;
  string_list merge_halves;  ///< Left and right of each merge, by rank.

  // Only a SentencePiece model has these.
  std::vector<std::uint32_t> piece_ranks;  ///< By id, in place of the merges.
  std::vector<token_id> control_ids;
  std::vector<token_id> unbreakable_ids;  ///< Found in a word before it is merged.

  /// False unless `text` is "left right".
  bool add_merge(std::string_view text) {
    const std::size_t space = text.find(' ');
    if (space == std::string_view::npos || space != text.rfind(' ')) return false;
    merge_halves.push_back(text.substr(0, space));
    merge_halves.push_back(text.substr(space + 1));
    return true;
  }
};

/// Receives nlohmann/json's SAX events. A tree of the whole file takes several times longer to build.
class tokenizer_file_reader {
 public:
  /// With `is_vocabulary`, the file holds only what `model.vocab` would.
  [[gnu::cold]] static tokenizer_file read(const std::filesystem::path& path, bool is_vocabulary = false) {
    const std::string text = read_text(path, max_tokenizer_bytes);
    tokenizer_file file{};
    tokenizer_file_reader reader(file, is_vocabulary);
    // Parsing a view shares its lexer's code with the readers of configs.
    // Not json::sax_parse, which would compile the readers of five binary formats into every program.
    using input = nlohmann::detail::iterator_input_adapter<const char*>;
    naming_file(path, [&] {
      nlohmann::detail::parser<json, input>(input(text.data(), text.data() + text.size())).sax_parse(&reader);
      require(file.settings.is_object(), "expected an object, got {}", file.settings.type_name());
    });
    return file;
  }

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(std::int64_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return scalar(value); }
  static bool binary(const json::binary_t& /*value*/) { return false; }

  bool number_unsigned(std::uint64_t value) {
    if (place_ != place::vocab || value > max_token_id) return scalar(value);
    file_->ids.push_back(static_cast<token_id>(value));
    return true;
  }

  bool string(const std::string& value) {
    if (place_ == place::merge_pair) {
      file_->merge_halves.push_back(value);
    } else if (place_ == place::merges) {
      if (!file_->add_merge(value)) refuse_entry();
      ++merge_count_;
    } else {
      scalar(value);
    }
    return true;
  }

  bool key(const std::string& name) {
    if (place_ == place::vocab) {
      file_->spellings.push_back(name);
    } else {
      key_ = name;
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) { return open(json::value_t::object, "vocab", place::vocab); }

  bool start_array(std::size_t /*size*/) {
    if (place_ != place::merges) return open(json::value_t::array, "merges", place::merges);
    place_ = place::merge_pair;
    return true;
  }

  bool end_object() {
    open_.pop_back();
    place_ = place::settings;
    return true;
  }

  bool end_array() {
    if (place_ != place::merge_pair) return end_object();
    if (file_->merge_halves.size() != 2 * (merge_count_ + 1)) refuse_entry();
    ++merge_count_;
    place_ = place::merges;
    return true;
  }

  static bool parse_error(std::size_t /*offset*/, const std::string& /*token*/, const std::exception& cause) {
    const std::string_view message = cause.what();
    fail("not valid JSON in UTF-8: {:.300}", message.substr(message.find("] ") + 2));
  }

 private:
  enum class place : std::uint8_t { settings, vocab, merges, merge_pair };
  static constexpr std::size_t max_depth = 32;

  tokenizer_file_reader(tokenizer_file& file, bool is_vocabulary)
      : file_(&file), is_vocabulary_(is_vocabulary) {}

  [[noreturn]] void refuse_entry() const {
    require(place_ == place::vocab, R"(merge {} should be "left right" or ["left", "right"])", merge_count_);
    fail(R"(the id of "{}" in "vocab" should be an integer from 0 to {})",
         file_->spellings[file_->spellings.size() - 1], max_token_id);
  }

  json& insert(json value) {
    if (place_ != place::settings) refuse_entry();
    if (open_.empty()) return file_->settings = std::move(value);
    json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    return parent[key_] = std::move(value);
  }

  bool scalar(json value) {
    insert(std::move(value));
    return true;
  }

  bool open(json::value_t type, std::string_view table_key, place table) {
    require(open_.size() < max_depth, "nested more than {} deep", max_depth);
    if (open_.size() == 1) in_model_ = key_ == "model";
    const bool is_table = is_vocabulary_ ? open_.empty() && table == place::vocab
                                         : in_model_ && open_.size() == 2 && key_ == table_key;
    open_.push_back(&insert(json(type)));
    if (is_table) place_ = table;
    return true;
  }

  tokenizer_file* file_;
  std::vector<json*> open_;
  std::string key_;
  std::size_t merge_count_ = 0;
  place place_ = place::settings;
  bool is_vocabulary_;
  bool in_model_ = false;
};

}  // namespace stagecraft::detail::tokenizing
