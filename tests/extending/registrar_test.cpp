#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <algorithm>
#include <stdexcept>

#include "changed_llama.hpp"
#include "stagecraft/api/check.hpp"
#include "stagecraft/api/op_profile.hpp"
#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/common/calls.hpp"

namespace stagecraft::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

std::vector<std::string> llama_ops() {
  return {"embedding", "rms_norm",  "linear",      "rotary", "attention",
          "add",       "pair_wise", "output_rows", "sample"};
}

/// A user's attention, whose zeros no other would give.
void attend_to_nothing(const attention_call<>& call, const batch_view& batch) {
  std::fill_n(call.output.row<float>(0), call.output.elements(batch.tokens), 0.0F);
}

bool attends(language_model& llm) {
  return llm.forward(std::vector{5, 6}, {{"attention.attended"}}).at("attention.attended", 1, 1)[0] != 0;
}

class Twins : public OnBackend {};

TEST_P(Twins, EachOperationCanRunAsItsTwin) {
  for (const std::string& op : llama_ops()) {
    SCOPED_TRACE(op);
    options.ops.exclude = {op};
    language_model llm = load_llama();
    EXPECT_THAT(llm.info().ops.on_host, ElementsAre(op));
    EXPECT_THAT(llm.info().ops.ops, Not(Contains(op)));
    expect_recorded_logits(llm, "plain");
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Twins, TheEngineCarriesATwinsCacheAndTokens) {
  options.ops.exclude = {"attention", "embedding"};
  expect_engine_carries_state(options);
  options.ops.exclude = {"sample"};
  expect_engine_carries_state(options);
}

TEST_P(Twins, ANativeKernelServesTheBackEndsThatItsExtraKeysName) {
  options.ops.add<native, attention_call<>>({"attention", "mine"}, attend_to_nothing);
  language_model unserved = load_llama();
  EXPECT_TRUE(attends(unserved));
  options.ops.kernels.front().extra_keys = {"cpu", "cuda"};
  language_model served = load_llama();
  EXPECT_FALSE(attends(served));
  EXPECT_THAT(served.info().ops.on_host, ElementsAre("attention"));
}

check_report check(const load_options& options, const std::string& family = "llama") {
  const auto subject = load_folder(fixture_folder(family), options).take_model();
  const auto twin = load_folder(fixture_folder(family), options_for("native")).take_model();
  return check_against_twin(*subject, *twin, recorded_ids());
}

TEST_P(Twins, ACheckPassesSoundKernels) {
  for (const char* family : {"llama", "qwen3", "gpt2"}) {
    const check_report report = check(options, family);
    EXPECT_EQ(report.first_departure(), nullptr) << family;
    EXPECT_EQ(report.keys.back().key, "logits");
    EXPECT_EQ(report.keys.back().position, 149);
  }
}

TEST_P(Twins, ACheckNamesTheOperationThatDepartsAndNoOther) {
  const auto wrong_in_decode = [](const map_call<>& call, const batch_view& batch) {
    for (std::size_t i = 0; i < call.output.elements(batch.tokens); ++i) {
      call.output.row<float>(0)[i] =
          call.input.row<float>(0)[i] + (batch.tokens == 1 ? 0 : call.tail.residual.row<float>(0)[i]);
    }
  };
  options.ops.add<native, map_call<>>({"add", "forgetful_add", {}, {"cpu", "cuda"}}, wrong_in_decode);
  const check_report report = check(options);
  const key_error* first = report.first_departure();
  ASSERT_NE(first, nullptr);
  EXPECT_EQ(first->key, "middle");
  EXPECT_EQ(first->layer, 0);
  EXPECT_EQ(first->position, 148);
  for (const key_error& key : report.keys)
    EXPECT_TRUE(key.error <= report.tolerance || key.ops == "add") << key.ops;
}

TEST_P(Twins, AProfileCountsEveryGroupsRunsAndBytes) {
  op_profile profile;
  options.ranges = &profile;
  language_model llm = load_llama();
  generate_options settings{.max_tokens = 4};
  settings.ignore_eos = true;
  llm.generate(std::vector{5, 6, 7}, settings);
  const std::vector<op_profile::row> rows = profile.rows();
  const auto gate = std::ranges::find_if(rows, [](const op_profile::row& row) {
    return row.one_token && row.group == "rms_norm+linear+pair_wise";
  });
  ASSERT_NE(gate, rows.end());
  EXPECT_EQ(gate->runs, 2U * 3);
  // The norm, two matrices with their biases, and one row in and out.
  EXPECT_EQ(gate->bytes, 6.0 * (96 + (320 * 97) + 96 + 160) * static_cast<double>(size_of(llm.info().type)));
  EXPECT_GT(gate->seconds, 0);
  EXPECT_THAT(profile.table(), HasSubstr("rotary+attention"));
  std::size_t runs = 0;
  for (const op_profile::row& row : rows) runs += row.runs;
  EXPECT_EQ(nlohmann::json::parse(profile.trace())["traceEvents"].size(), runs);
}

TEST_P(Twins, AProfileCountsOnlyTheExpertsThatATokenReads) {
  op_profile profile;
  options.ranges = &profile;
  options.load_tokenizer = false;
  language_model llm = load_folder(fixture_folder("mixtral"), options);
  llm.generate(std::vector{5}, {.max_tokens = 1});
  const std::vector<op_profile::row> rows = profile.rows();
  const auto experts = std::ranges::find(rows, "experts", &op_profile::row::group);
  ASSERT_NE(experts, rows.end());
  // In each of two layers: two experts, whose 40 gates and ups are padded to 64; a row in and out; the
  // routes.
  const double elements = (2 * ((2 * 64 * 64) + (64 * 40))) + (2 * 64);
  EXPECT_EQ(experts->bytes, 2 * ((elements * static_cast<double>(size_of(llm.info().type))) + 16));
}

INSTANTIATE_TEST_SUITE_P(All, Twins, testing::Values("cpu_float32", "cpu_bfloat16", "bfloat16"),
                         backend_name());

class Registrar : public OnBackend {
 protected:
  [[nodiscard]] registration chosen() const {
    return measure_folder<llama>(fixture_folder("llama"), options).ops;
  }
  void offer(implementation about) {
    options.ops.add<cpu, attention_call<>>(std::move(about), attend_to_nothing);
  }
};

TEST_P(Registrar, ListsWhatItRegisteredInOrder) {
  const registration all = chosen();
  EXPECT_EQ(all.ops, llama_ops());
  ASSERT_EQ(all.implementations.size(), all.ops.size());
  EXPECT_EQ(all.implementations[4], "cpu_attention");
  EXPECT_EQ(all.device, "cpu");
  EXPECT_THAT(all.on_host, IsEmpty());
  EXPECT_THAT(all.excluded, IsEmpty());
}

TEST_P(Registrar, AUsersKernelRunsUntilItIsExcludedOrPatched) {
  offer({"attention", "mine"});
  language_model swapped = load_llama();
  EXPECT_FALSE(attends(swapped));
  EXPECT_EQ(swapped.info().ops.implementations.back(), "mine");
  options.ops.exclude = {"mine"};
  language_model restored = load_llama();
  EXPECT_TRUE(attends(restored));
  EXPECT_THAT(restored.info().ops.on_host, IsEmpty());
  options.ops.exclude = {"attention"};
  options.ops.patched = {"attention"};
  language_model patched = load_llama();
  EXPECT_TRUE(attends(patched));
  EXPECT_THAT(patched.info().ops.ops, Not(Contains("attention")));
  EXPECT_THAT(patched.info().ops.on_host, IsEmpty());
}

TEST_P(Registrar, AnIncludeListOverridesExclusionsButNoCondition) {
  offer({"attention", "on_gpus", [](const target& device) { return device.on_gpu; }});
  options.ops.include = {"cpu_linear", "attention"};
  options.ops.exclude = {"linear"};
  EXPECT_THAT(chosen().implementations, ElementsAre("cpu_linear", "cpu_attention"));
  EXPECT_EQ(chosen().on_host.size(), llama_ops().size() - 2);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Registrar, AnEmptySelectionIsAWarningAndRunsTheTwins) {
  options.ops.include = {"attentoin"};
  language_model llm = load_llama();
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("\"attentoin\""), HasSubstr("selects nothing")));
  EXPECT_EQ(llm.logits(recorded_ids()),
            load_folder<llama>(fixture_folder("llama"), options_for("native")).logits(recorded_ids()));
}

TEST_P(Registrar, AFailedEntryWarnsAndTheRestRegister) {
  offer({"attention", "throwing", [](const target&) -> bool { throw std::runtime_error("no licence"); }});
  offer({"linear", "misplaced"});
  options.ops.add<cuda, attention_call<>>({"attention", "foreign", {}, {"cpu"}}, attend_to_nothing);
  options.ops.add<cuda, attention_call<>>({"attention", "elsewhere"}, attend_to_nothing);
  offer({"attention", "sound"});
  EXPECT_EQ(chosen().implementations.back(), "sound");
  EXPECT_THAT(warnings,
              ElementsAre(HasSubstr("throwing is not registered: no licence"),
                          HasSubstr("misplaced is not registered"), HasSubstr("cuda cannot run on cpu")));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Registrar, testing::Values("cpu_float32"), backend_name());

TEST(Registrars, AnySetOfExclusionsGivesTheSameText) {
  const auto text = [](const std::vector<std::string>& excluded) {
    load_options options = options_for("cpu_float32");
    options.ops.exclude = excluded;
    options.load_tokenizer = false;
    options.threads = 1;
    return load_folder<llama>(fixture_folder("llama"), options)
        .generate(std::vector{9, 8, 7}, {.max_tokens = 6})
        .token_ids;
  };
  const std::vector<token_id> expected = text({});
  EXPECT_TRUE(rc::check([&] {
    RC_ASSERT(text(*rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(llama_ops()))) ==
              expected);
  }));
}

TEST(Dumps, SavedKeysAreComparedByName) {
  const temporary_folder folder;
  language_model llm = load_folder<llama>(fixture_folder("llama"), options_for("cpu_float32"));
  std::vector<tapped_key> keys = llm.forward(std::vector{5, 6, 7}, {{"output"}, {"embedded"}}).keys;
  save_keys(folder / "keys.safetensors", keys);
  const auto dump = open_safetensors(folder / "keys.safetensors");
  EXPECT_THAT(dump->names(), UnorderedElementsAre("embedded", "layers.0.output", "layers.1.output"));
  EXPECT_EQ(read_floats(*dump, "layers.1.output"), keys[2].values);
  EXPECT_EQ(compare_keys(keys, *dump, 0).first_departure(), nullptr);

  keys[2].values[96] = NAN;
  const check_report report = compare_keys(keys, *dump, 1e-3);
  ASSERT_EQ(report.first_departure(), &report.keys[2]);
  EXPECT_EQ(report.keys[2].position, 1);
  keys[0].values.resize(96);
  EXPECT_THAT([&] { compare_keys(keys, *dump, 0); }, fails_with("embedded", "[3, 96]", "[1, 96]"));
  keys.pop_back();
  EXPECT_THAT([&] { compare_keys(keys, *dump, 0); }, fails_with("layers.1.output", "none of the tapped"));
  EXPECT_THAT([&] { save_keys(folder / "absent/keys", keys); }, fails_with("absent/keys", "No such file"));
}

}  // namespace
}  // namespace stagecraft::test
