#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "stagecraft/graph/fusion.hpp"
#include "stagecraft/graph/memory_plan.hpp"
#include "stagecraft/graph/stepping.hpp"
#include "toy_ops.hpp"

namespace graph_test {

using namespace stagecraft;
using namespace toy;
using testing::ElementsAre;
using testing::HasSubstr;

auto throws(const std::string& text) { return testing::ThrowsMessage<error>(HasSubstr(text)); }

using trace = std::vector<std::string>;

TEST(State, IsSingleAssignment) {
  state<key<"a", int>, key<"b", std::unique_ptr<int>>> s;
  EXPECT_EQ(s.get("a"_key), nullptr);
  EXPECT_THAT([&] { s["a"_key]; }, throws("\"a\" is missing"));
  s.set("a"_key, 1);
  EXPECT_THAT([&] { s.set("a"_key, 2); }, throws("\"a\" is written twice"));
  EXPECT_THAT([&] { s.update("b"_key = std::make_unique<int>(5), "a"_key = 2); },
              throws("\"a\" is written twice"));
  EXPECT_EQ(s.get("b"_key), nullptr);
  EXPECT_EQ(s.pop("a"_key), 1);
  s.update("b"_key = std::make_unique<int>(5), "a"_key = 2);
  EXPECT_EQ(*s.get("a"_key), 2);
  EXPECT_EQ(*s.pop("b"_key), 5);
  s.erase("a"_key);
  EXPECT_THAT([&] { s.erase("a"_key); }, throws("\"a\" is missing"));
}

TEST(State, ClearsOnlyTheExpectedKeys) {
  state<key<"a", int>, key<"b", int>, key<"c", int>> s;
  s.update("a"_key = 1, "b"_key = 2);
  EXPECT_THAT([&] { s.clear("a"_key); }, throws("\"b\" is left over"));
  EXPECT_THAT([&] { s.clear("a"_key, "b"_key, "c"_key); }, throws("\"c\" is missing"));
  s.clear("b"_key, "a"_key);
  EXPECT_EQ(s.get("a"_key), nullptr);
  s.clear();
}

/// Appends its letter to the text that it is handed.
struct append : operation<"op_append"> {
  explicit append(char next) : letter(next) {}
  auto operator()(auto& /*state*/, auto previous) const {
    return values{"text"_key = previous["text"_key] + letter};
  }
  char letter;
};

auto text(const char* start) { return values{"text"_key = std::string(start)}; }

TEST(Run, AnEmptyListReturnsItsInput) {
  const auto nothing = sequence();
  EXPECT_EQ(run(nothing, text("in"))["text"_key], "in");
  stepping_executor steps(nothing, text("in"));
  EXPECT_EQ(steps.stage_count(), 0);
  EXPECT_EQ(steps.result()["text"_key], "in");
}

TEST(Run, ValuesPassAcrossYieldsAndJoinedLists) {
  const auto list = sequence(sequence(append('a'), yield, append('b')), sequence(append('c'), yield));
  EXPECT_EQ(run(list, text(">"))["text"_key], ">abc");
  stepping_executor steps(list, text(">"));
  ASSERT_EQ(steps.stage_count(), 2);
  steps.step();
  EXPECT_THAT([&] { steps.result(); }, throws("only 1 of 2 stages"));
  steps.step();
  EXPECT_THAT([&] { steps.step(); }, throws("all 2 stages have run"));
  EXPECT_EQ(steps.result()["text"_key], ">abc");
}

TEST(Run, BlocksKeepTheirKeysPrivateAndEachRunIsFresh) {
  const auto list = block<in<"x">, out<"y">>(
      affine<"x", "t">(2), block<in<"x">, out<"u">>(affine<"x", "t">(10), affine<"t", "u">(1, 1)),
      negate_in_place<"t", "t">(), sum<"t", "u", "y">());
  EXPECT_EQ(run(list, values{"x"_key = 3})["y"_key], -6 + 31);
  EXPECT_EQ(run(list, values{"x"_key = 1})["y"_key], -2 + 11);
}

struct forgetful : operation<"forgetful", writes<key<"y", int>>> {
  void operator()(auto& /*state*/) const {}
};

TEST(Run, AnOperationMustWriteWhatItDeclares) {
  const auto list = block<in<>, out<"y">>(forgetful{});
  EXPECT_THAT([&] { run(list); }, throws("forgetful: key \"y\" is declared but was not written"));
  stepping_executor steps(list);
  EXPECT_THROW(steps.step(), error);
  EXPECT_THAT([&] { steps.step(); }, throws("an earlier stage failed"));
}

struct owners : operation<"owners", reads<key<"p", std::shared_ptr<int>>>, writes<key<"n", int>>> {
  void operator()(auto& state) const { state.set("n"_key, static_cast<int>(state["p"_key].use_count())); }
};

TEST(Run, AValueDiesAtItsLastRead) {
  const auto list = block<in<"p">, out<"y">>(owners{}, yield, affine<"n", "y">());
  const auto shared = std::make_shared<int>();
  stepping_executor steps(list, values{"p"_key = shared});
  EXPECT_EQ(shared.use_count(), 2);
  steps.step();
  EXPECT_EQ(shared.use_count(), 1);
}

RC_GTEST_PROP(Run, RepeatAndChooseMatchAPlainLoop, (std::int16_t start, std::int16_t step)) {
  const auto flags = *rc::gen::resize(8, rc::gen::arbitrary<std::vector<bool>>());
  const int rounds = static_cast<int>(flags.size());
  const auto list = block<in<"x", "step">, out<"y">>(
      repeat<in<"x", "step">, out<"z">>(
          rounds,
          [&](int i) {
            return block<in<"a", "s">, out<"b">>(
                choose(flags[i], block<in<"a", "s">, out<"c">>(sum<"a", "s", "c">(), yield),
                       block<in<"a", "s">, out<"c">>(affine<"a", "c">(2))),
                affine<"c", "b">(1, i));
          }),
      sum<"x", "z", "y">());
  int expected = start;
  int stages = 1;
  for (int i = 0; i < rounds; ++i) {
    expected = (flags[i] ? expected + step : expected * 2) + i;
    stages += flags[i] ? 2 : 1;
  }
  const values input{"x"_key = int{start}, "step"_key = int{step}};
  RC_ASSERT(run(list, input)["y"_key] == expected + start);
  stepping_executor steps(list, input);
  RC_ASSERT(steps.stage_count() == stages);
  while (!steps.done()) steps.step();
  RC_ASSERT(steps.result()["y"_key] == expected + start);
}

TEST(Run, RepeatMayCarryOneKeyTwice) {
  const auto body = [](int) {
    return block<in<"a", "b">, out<"c", "d">>(sum<"a", "b", "c">(), affine<"a", "d">());
  };
  const auto result =
      run(block<in<"x">, out<"p", "q">>(repeat<in<"x", "x">, out<"p", "q">>(4, body)), values{"x"_key = 1});
  EXPECT_EQ(result["p"_key], 8);
  EXPECT_EQ(result["q"_key], 5);
}

using box = std::unique_ptr<int>;
struct increment : operation<"increment", consumes<key<"box", box>>, writes<key<"box", box>>> {
  void operator()(auto& state) const {
    box held = state.pop("box"_key);
    ++*held;
    state.set("box"_key, std::move(held));
  }
};

TEST(Run, RepeatMovesValuesThatCannotBeCopied) {
  const auto list = block<in<"first">, out<"last">>(
      repeat<in<"first">, out<"last">>(3, [](int) { return block<in<"box">, out<"box">>(increment{}); }));
  EXPECT_EQ(*run(list, values{"first"_key = std::make_unique<int>(4)})["last"_key], 7);
}

struct recorder : profiler {
  void push(const std::string& name) override {
    events.push_back(std::string(depth++, ' ') + name);
    if (depth == 1) stages.push_back(name);
  }
  void pop() noexcept override { --depth; }
  trace events;
  trace stages;
  std::size_t depth = 0;
};

TEST(Profile, NamesStagesAndOperations) {
  recorder ranges;
  run(sequence(append('a'), append('b'), yield, append('c')), text(""), {.prefix = "L.", .ranges = &ranges});
  EXPECT_THAT(ranges.events, ElementsAre("primary0", " L.append", " L.append", "primary1", " L.append"));
  EXPECT_EQ(ranges.depth, 0);
}

TEST(Overlap, AlternatesWithAnOffset) {
  const auto list = sequence(append('0'), yield, append('1'), yield, append('2'), yield, append('3'));
  const auto order = [&](int offset) {
    recorder ranges;
    const auto [a, b] = run_overlapped(list, text("A"), list, text("B"), offset, {.ranges = &ranges});
    EXPECT_EQ(a["text"_key] + b["text"_key], "A0123B0123");
    return ranges.stages;
  };
  EXPECT_THAT(order(2), ElementsAre("a0", "a1", "a2", "b0", "a3", "b1", "b2", "b3"));
  EXPECT_THAT(order(0), ElementsAre("a0", "b0", "a1", "b1", "a2", "b2", "a3", "b3"));
  EXPECT_THAT(order(4), ElementsAre("a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"));
  EXPECT_THAT([&] { order(5); }, throws("the offset is 5"));
  EXPECT_THAT([&] { run_overlapped(list, text(""), sequence(append('x')), text(""), 0); },
              throws("4 and 1 stages"));
}

/// `sum` is an anchor that takes in one `affine` on each side.
struct toy_rules {
  template <class Op>
  static constexpr char role_of() {
    return Op::name.view()[0];
  }
  static constexpr bool is_anchor(char role) { return role == 's'; }
  static constexpr bool joins_before(char /*anchor*/, char role, char following) {
    return role == 'a' && following == 's';
  }
  static constexpr bool joins_after(char /*anchor*/, char preceding, char role) {
    return role == 'a' && preceding == 's';
  }
};

struct group_recorder {
  template <class Member>
  void add(Member member) {
    member.op(member.state);
    groups += member.op.name.view()[0];
  }
  void alone(auto member) {
    add(member);
    groups += ' ';
  }
  void fused(auto before, auto anchor, auto after) {
    std::apply([&](auto... members) { (add(members), ...); },
               std::tuple_cat(before, std::tuple(anchor), after));
    groups += ' ';
  }
  void yield() { groups += "| "; }
  std::string groups;
};

std::string groups_of(const auto& list) {
  group_recorder lowerer;
  const values input{"x"_key = 5};
  EXPECT_EQ(lower<toy_rules>(list, input, lowerer)["y"_key], run(list, input)["y"_key]);
  return lowerer.groups;
}

template <class... Items>
auto x_to_y(Items... items) {
  return block<in<"x">, out<"y">>(items...);
}

TEST(Fusion, CrossesBlocksButNotYieldsOrOtherReaders) {
  const affine<"x", "a"> before(2);
  const sum<"x", "a", "b"> anchor;
  const affine<"b", "y"> after(3);
  EXPECT_EQ(groups_of(x_to_y(before, anchor, after)), "asa ");
  EXPECT_EQ(groups_of(x_to_y(block<in<"x">, out<"a">>(before), block<in<"x", "a">, out<"b">>(anchor), after)),
            "asa ");
  EXPECT_EQ(groups_of(x_to_y(before, yield, anchor, after)), "a | sa ");
  EXPECT_EQ(groups_of(x_to_y(before, anchor, affine<"b", "c">(), sum<"a", "c", "y">())), "a sa s ");
  EXPECT_EQ(groups_of(block<in<"x">, out<"y", "b">>(before, anchor, after)), "as a ");
  EXPECT_EQ(groups_of(x_to_y(before, sum<"a", "a", "b">(), after)), "a sa ");
}

RC_GTEST_PROP(MemoryPlan, BuffersAliveTogetherNeverOverlap, ()) {
  std::vector<lifetime> buffers(*rc::gen::inRange(0, 40));
  int now = 0;
  for (lifetime& buffer : buffers) {
    now += *rc::gen::inRange(0, 2);
    buffer = {*rc::gen::inRange<std::size_t>(1, 500), now, now + *rc::gen::inRange(0, 6)};
  }
  const memory_plan plan = plan_memory(buffers, 64);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    RC_ASSERT(plan.offsets[i] % 64 == 0U);
    RC_ASSERT(plan.offsets[i] + buffers[i].bytes <= plan.bytes);
    for (std::size_t j = 0; j < i; ++j) {
      const bool apart = plan.offsets[i] >= plan.offsets[j] + buffers[j].bytes ||
                         plan.offsets[j] >= plan.offsets[i] + buffers[i].bytes;
      RC_ASSERT(apart || buffers[j].last < buffers[i].first);
    }
  }
}

TEST(MemoryPlan, AChainNeedsTwoBuffers) {
  std::vector<lifetime> chain;
  chain.reserve(100);
  for (int i = 0; i < 100; ++i) chain.push_back({256, i, i + 1});
  EXPECT_EQ(plan_memory(chain, 256).bytes, 512);
}

}  // namespace graph_test
