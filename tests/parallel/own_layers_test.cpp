#include <string>
#include <vector>

#include "stagecraft/api/build.hpp"
#include "stagecraft/models/llama.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace own_layers_test {

using namespace stagecraft;
using namespace stagecraft::test;

enum class flaw : std::uint8_t { none, no_split, no_sum, not_halves };

/// Only a gated MLP, from Llama's weights. The embeddings are added again at the end, so two keys cross a
/// cut.
struct mlps : llama {
  struct settings : llama_config {
    flaw has = flaw::none;
  };

  static settings read(const config& file) {
    return {llama::read(file), static_cast<flaw>(file.get("flaw", 0))};
  }

  static auto operations(const settings& c) {
    const weights w = weights()["model"];
    const linear_split up =
        c.has == flaw::no_split ? linear_split{} : (c.has == flaw::not_halves ? by_outputs : by_halves);
    const linear_split down = c.has == flaw::no_sum ? linear_split{} : by_inputs;
    const auto layer = [&](int i) {
      const weights own = w["layers"][i]["mlp"];
      return block<in<"hidden">, out<"output">>(
          linear<"hidden", "gate_up">(
              own, {{"gate_proj", c.intermediate_size}, {"up_proj", c.intermediate_size}}, {.split = up}),
          pair_wise<"gate_up", "gated">({c.hidden_act}),
          linear<"gated", "output">(own["down_proj"], c.hidden_size, {.split = down}));
    };
    return decoder_with_ending(
        c,
        sequence(embedding<"tokens", "words">(w["embed_tokens"], c.vocab_size, c.hidden_size),
                 rms_norm<"words", "embedded">(w["norm"], c.rms_norm_eps)),
        layer, output_rows<"words", "last_words">(), add<"last", "last_words", "normed">(),
        lm_head<"logits">(c, w["embed_tokens"]));
  }
};

class OwnLayers : public testing::Test {
 protected:
  [[nodiscard]] static config with(flaw has) {
    const std::string text = read_file(fixture_folder("llama") / "config.json");
    return config::from_text(fmt::format(R"({{"flaw": {},{})", static_cast<int>(has), text.substr(1)),
                             "config");
  }

  std::vector<std::string> errors(flaw has, const parallel_options& split) {
    return errors_of_job(
        split,
        [&](const parallel_options& own) {
          return load_parallel<mlps, cpu>(with(has), *tensors, own, rank_options());
        },
        [&](language_model& llm) {
          expect_close(llm.logits(ids),
                       load_weights<mlps, cpu>(with(has), *tensors, rank_options()).logits(ids));
        });
  }

  std::unique_ptr<tensor_source> tensors = open_checkpoint(fixture_folder("llama"));
  std::vector<token_id> ids{5, 300, 17, 160, 2, 99};
};

TEST_F(OwnLayers, SplitAsTheirLinearsDeclareAndSendEveryLiveKey) {
  EXPECT_THAT(errors(flaw::none, {.tensor = 2, .pipeline = 2, .overlap = true}), testing::Each(""));
}

TEST_F(OwnLayers, NeedDeclareNothingForAPipeline) {
  EXPECT_THAT(errors(flaw::no_split, {.pipeline = 2}), testing::Each(""));
}

TEST_F(OwnLayers, AreRefusedByNameIfTheirSplitIsWrong) {
  using testing::Each;
  using testing::HasSubstr;
  EXPECT_THAT(errors(flaw::no_split, {.tensor = 2}), Each(HasSubstr("llama cannot be split")));
  EXPECT_THAT(errors(flaw::no_sum, {.tensor = 2}),
              Each(HasSubstr("layers.0.mlp.down_proj.weight reads rows")));
  EXPECT_THAT(errors(flaw::not_halves, {.tensor = 2}), Each(HasSubstr(R"(pair_wise cannot be split)")));
}

struct by_head {
  [[nodiscard]] float score(float scaled, const score_place& place) const {
    return scaled * (1.0F + place.head);
  }
};

TEST(OwnVariant, MustSayHowItStartsAtAnotherHead) {
  both variant{sliding_window(3), by_head{}};
  EXPECT_THAT([&] { start_at_head(variant, 2); }, fails_with("no start_at_head"));
}

}  // namespace own_layers_test
