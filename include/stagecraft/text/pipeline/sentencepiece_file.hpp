#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <protozero/pbf_reader.hpp>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/merge_table.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/pipeline/tokenizer_file.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// Reads a SentencePiece model as the `tokenizer.json` that gives the same ids. The field numbers are those
/// of `sentencepiece_model.proto`.
class sentencepiece_reader {
 public:
  /// Without `prefixes_every_part`, text that follows an added token gets no dummy prefix.
  [[gnu::cold]] static tokenizer_file read(const std::filesystem::path& path, bool prefixes_every_part) {
    const std::string bytes = read_text(path, max_tokenizer_bytes);
    tokenizer_file file{};
    sentencepiece_reader reader(file);
    naming_file(path, [&] {
      try {
        reader.read_model(protozero::pbf_reader(bytes));
      } catch (const protozero::exception& cause) {
        fail("not a SentencePiece model, or cut short: {}", cause.what());
      }
    });
    const char* scheme = prefixes_every_part ? "always" : "first";
    const int stripped = reader.squeezes_ ? INT32_MAX : static_cast<int>(reader.prefixes_);
    file.settings = parse_json_object(
        fmt::format(R"({{"model": {{"vocab": {{}}, "merges": [], "fuse_unk": true, "byte_fallback": true}},
          "pre_tokenizer": {{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "{}",
                             "split": false, "add_dummy_prefix": true, "remove_extra_whitespaces": {}}},
          "decoder": {{"type": "Sequence", "decoders": [
            {{"type": "Replace", "pattern": {{"String": "\u2581"}}, "content": " "}}, {{"type": "ByteFallback"}},
            {{"type": "Fuse"}}, {{"type": "Strip", "content": " ", "start": {}, "stop": 0}}]}}}})",
                    reader.prefixes_ ? scheme : "never", reader.squeezes_, stripped),
        path.native(), max_tokenizer_bytes);
    file.settings["model"]["unk_token"] = reader.unknown_;
    return file;
  }

 private:
  static constexpr std::size_t max_piece_bytes = 1024;  // Each way to cut a piece in two is looked up.

  enum piece_type : std::uint8_t { normal = 1, unknown, control, user_defined };

  explicit sentencepiece_reader(tokenizer_file& file) : file_(&file) {}

  static constexpr std::uint32_t number(std::uint32_t field) {
    return protozero::tag_and_type(field, protozero::pbf_wire_type::varint);
  }
  static constexpr std::uint32_t bytes(std::uint32_t field) {
    return protozero::tag_and_type(field, protozero::pbf_wire_type::length_delimited);
  }

  /// Floats that are not negative are ordered as their bits are, and the others the other way round.
  static std::uint32_t rank_of(float score) {
    const auto bits = std::bit_cast<std::uint32_t>(score == 0 ? 0.0F : score);
    return score < 0 ? bits : 0x7FFFFFFFU - bits;
  }

  [[gnu::cold]] void read_model(protozero::pbf_reader model) {
    bool has_normalizer = false;
    while (model.next()) {
      if (model.tag_and_type() == bytes(1)) {
        read_piece(model.get_message());
      } else if (model.tag_and_type() == bytes(2)) {
        read_trainer(model.get_message());
      } else if (model.tag_and_type() == bytes(3) || model.tag_and_type() == bytes(5)) {
        const bool is_normalizer = model.tag() == 3;  // The other is the denormalizer.
        has_normalizer = has_normalizer || is_normalizer;
        read_normalizer(model.get_message(), is_normalizer);
      } else {
        model.skip();
      }
    }
    require(has_normalizer && !unknown_.empty(), "not a SentencePiece model, or cut short: it has no {}",
            has_normalizer ? "unknown piece" : "\"normalizer_spec\"");
    require(model_type_ == 2, R"(the "model_type" {} ({}) is not supported; only 2 (BPE) is)", model_type_,
            model_type_ == 1 ? "Unigram" : "words or characters");
  }

  [[gnu::cold]] void read_piece(protozero::pbf_reader piece) {
    std::string_view spelling;
    float score = 0;
    std::uint64_t type = normal;
    while (piece.next()) {
      if (piece.tag_and_type() == bytes(1)) {
        const protozero::data_view view = piece.get_view();
        spelling = {view.data(), view.size()};
      } else if (piece.tag_and_type() == protozero::tag_and_type(2U, protozero::pbf_wire_type::fixed32)) {
        score = piece.get_float();
      } else if (piece.tag_and_type() == number(3)) {
        type = piece.get_uint64();
      } else {
        piece.skip();
      }
    }
    const std::size_t id = file_->ids.size();
    require(id <= max_token_id, "more than {} pieces", max_token_id + 1);
    require(!spelling.empty() && spelling.size() <= max_piece_bytes,
            "piece {} has {} bytes; expected from 1 to {}", id, spelling.size(), max_piece_bytes);
    utf8::require_valid(spelling, "a piece");
    file_->spellings.push_back(spelling);
    file_->ids.push_back(static_cast<token_id>(id));
    file_->piece_ranks.push_back(type == normal ? rank_of(score) : no_rank);
    if (type == unknown) unknown_ = spelling;
    if (type == unknown || type == control) file_->control_ids.push_back(static_cast<token_id>(id));
    if (type == user_defined) file_->unbreakable_ids.push_back(static_cast<token_id>(id));
  }

  [[gnu::cold]] void read_trainer(protozero::pbf_reader trainer) {
    while (trainer.next()) {
      if (trainer.tag_and_type() == number(3)) {
        model_type_ = trainer.get_uint64();
      } else if (trainer.tag_and_type() == number(24)) {
        require(trainer.get_uint64() == 0, "the setting \"treat_whitespace_as_suffix\" is not supported");
      } else {
        trainer.skip();
      }
    }
  }

  [[gnu::cold]] void read_normalizer(protozero::pbf_reader rules, bool is_normalizer) {
    while (rules.next()) {
      if (rules.tag_and_type() == bytes(2)) {
        require(rules.get_view().empty(), "the setting \"precompiled_charsmap\" is not supported");
      } else if (is_normalizer && rules.tag_and_type() == number(3)) {
        prefixes_ = rules.get_uint64() != 0;
      } else if (is_normalizer && rules.tag_and_type() == number(4)) {
        squeezes_ = rules.get_uint64() != 0;
      } else if (is_normalizer && rules.tag_and_type() == number(5)) {
        require(rules.get_uint64() != 0, "turning off \"escape_whitespaces\" is not supported");
      } else {
        rules.skip();
      }
    }
  }

  tokenizer_file* file_;
  std::string unknown_;
  // The defaults are those of the format.
  std::uint64_t model_type_ = 1;
  bool prefixes_ = true;
  bool squeezes_ = true;
};

}  // namespace stagecraft::detail::tokenizing
