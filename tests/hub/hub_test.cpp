#include "stagecraft/api/hub.hpp"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "hub/mock_hub.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace hub_test {

namespace fs = std::filesystem;
using namespace stagecraft;
using namespace stagecraft::test;
using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;
using testing::UnorderedElementsAre;

const std::string first_commit(40, '1');
const std::string second_commit(40, '2');

// The ETags come from `git hash-object` and `sha256sum`.
const hub_file config_file = {"{}", "9e26dfeeb6e641a33dae4961196235bdb965b21b"};
const hub_file weights_file = {std::string(1'000'000, 'a'),
                               "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"};

const mock_hub::files whole_model = {{"config.json", config_file},
                                     {"tokenizer.json", {"tokens", "t1"}},
                                     {"tokenizer_config.json", {"", "t2"}},
                                     {"generation_config.json", {"generation", "g1"}},
                                     {"pytorch_model.bin", {"pickle", "p1"}},
                                     {"model.safetensors", weights_file}};

mock_hub::files sharded_model(const std::string& version,
                              const std::string& second_shard = "sub/2.safetensors") {
  const std::string index = R"({"weight_map": {"a": "1.safetensors", "b": ")" + second_shard + "\"}}";
  return {{"config.json", config_file},
          {"model.safetensors.index.json", {index, "index-" + version}},
          {"1.safetensors", {"one " + version, "one-" + version}},
          {"sub/2.safetensors", {"two " + version, "two-" + version}}};
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename().string());
  return names;
}

auto downloading(const download_options& options = {}) {
  return [options] { download("owner/model", options); };
}

/// Runs in an empty folder, with variables that point only at it and at the mock.
class hub : public testing::Test {
 protected:
  hub() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN", "HF_TOKEN_PATH",
          "HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"}) {
      set(name, "");
    }
    set("HOME", home.path());
    set("HF_HOME", home / "hf");
    set("HF_ENDPOINT", server.url() + "/");
    set("no_proxy", "*");
    fs::current_path(home.path());
    server.push(first_commit, whole_model);
  }

  ~hub() override {
    fs::current_path(working_folder_);
    for (const auto& [name, value] : saved_)
      value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
  }

  void set(const std::string& name, const std::string& value) {
    const char* old = std::getenv(name.c_str());
    saved_.emplace(name, old == nullptr ? std::nullopt : std::optional<std::string>(old));
    ::setenv(name.c_str(), value.c_str(), 1);
  }

  download_options noting_warnings() {
    return {.events = {.on_warning = [this](std::string_view text) { warnings.emplace_back(text); }}};
  }

  /// Changes only the replies of the storage server.
  void tamper_with_storage(const std::function<void(server_reply&)>& change) {
    server.tamper([change](const server_request& request, server_reply& reply) {
      if (request.target.starts_with("/storage/")) change(reply);
    });
  }

  void expect_no_weights() {
    EXPECT_FALSE(fs::exists(fs::symlink_status(snapshot / "model.safetensors")));
    EXPECT_FALSE(fs::exists(blob));
    set("HF_HUB_OFFLINE", "1");
    EXPECT_THAT(downloading(), fails_with("HF_HUB_OFFLINE"));
    set("HF_HUB_OFFLINE", "");
  }

  static bool has_weights(const fs::path& folder) {
    return read_file(folder / "model.safetensors") == weights_file.bytes;
  }

  temporary_folder home;
  mock_hub server;
  fs::path cache = home / "hf/hub/models--owner--model";
  fs::path snapshot = cache / "snapshots" / first_commit;
  fs::path blob = cache / "blobs" / weights_file.etag;
  fs::path partial = blob.string() + ".incomplete";
  std::vector<std::string> warnings;

 private:
  fs::path working_folder_ = fs::current_path();
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(hub, fills_the_standard_cache) {
  ASSERT_EQ(download("owner/model"), snapshot);
  EXPECT_THAT(names_in(snapshot),
              UnorderedElementsAre("config.json", "tokenizer.json", "tokenizer_config.json",
                                   "generation_config.json", "model.safetensors"));
  EXPECT_TRUE(has_weights(snapshot));
  EXPECT_EQ(fs::read_symlink(snapshot / "config.json"), "../../blobs/" + config_file.etag);
  EXPECT_THAT(names_in(cache / "blobs"),
              UnorderedElementsAre(config_file.etag, weights_file.etag, "t1", "t2", "g1"));
  EXPECT_EQ(read_file(cache / "refs/main"), first_commit);
  EXPECT_THAT(names_in(cache / ".no_exist" / first_commit),
              UnorderedElementsAre("chat_template.jinja", "quantize_config.json", "special_tokens_map.json",
                                   "additional_chat_templates"));
  EXPECT_THAT(read_file(home / "hf/hub/CACHEDIR.TAG"),
              StartsWith("Signature: 8a477f597d28d172789f06886806bc55"));
}

TEST_F(hub, fetches_the_template_for_tools) {
  const std::string name = "additional_chat_templates/tool_use.jinja";
  mock_hub::files files = whole_model;
  files[name] = {"with tools", "j1"};
  server.push(second_commit, files);
  EXPECT_EQ(read_file(download("owner/model", {.files = hub_files::tokenizer}) / name), "with tools");
}

TEST_F(hub, fetches_only_the_files_asked_for) {
  EXPECT_THAT(names_in(download("owner/model", {.files = hub_files::config})), ElementsAre("config.json"));
  EXPECT_THAT(names_in(download("owner/model", {.files = hub_files::tokenizer})),
              UnorderedElementsAre("config.json", "tokenizer.json", "tokenizer_config.json"));
}

TEST_F(hub, falls_back_on_the_older_formats) {
  const hub_file some = {"x", "x1"};
  server.push(first_commit,
              {{"config.json", config_file}, {"tokenizer.model", some}, {"pytorch_model.bin", some}});
  EXPECT_THAT(names_in(download("owner/model")),
              UnorderedElementsAre("config.json", "tokenizer.model", "pytorch_model.bin"));
  server.push(second_commit, {{"config.json", config_file},
                              {"vocab.json", some},
                              {"merges.txt", some},
                              {"added_tokens.json", some},
                              {"pytorch_model.bin.index.json", {R"({"weight_map": {"a": "1.bin"}})", "i1"}},
                              {"1.bin", some}});
  EXPECT_THAT(names_in(download("owner/model")),
              UnorderedElementsAre("config.json", "vocab.json", "merges.txt", "added_tokens.json",
                                   "pytorch_model.bin.index.json", "1.bin"));
}

TEST_F(hub, fetches_gptqs_older_config_with_the_models) {
  auto files = whole_model;
  files["quantize_config.json"] = {"{}", "q1"};
  server.push(second_commit, files);
  EXPECT_THAT(names_in(download("owner/model", {.files = hub_files::config})),
              UnorderedElementsAre("config.json", "quantize_config.json"));
}

TEST_F(hub, a_cached_branch_costs_one_request_and_a_cached_commit_none) {
  download("owner/model");
  server.take_log();
  EXPECT_EQ(download("owner/model"), snapshot);
  EXPECT_EQ(download("owner/model", {.revision = first_commit}), snapshot);
  EXPECT_THAT(server.take_log(), ElementsAre("HEAD /owner/model/resolve/main/config.json"));
}

TEST_F(hub, a_new_commit_reuses_unchanged_blobs) {
  download("owner/model");
  auto changed = whole_model;
  changed["tokenizer.json"] = {"new tokens", "t3"};
  server.push(second_commit, changed, "refs%2Fpr%2F1");
  server.take_log();
  const auto folder = download("owner/model", {.revision = "refs/pr/1"});
  EXPECT_EQ(read_file(folder / "tokenizer.json"), "new tokens");
  EXPECT_TRUE(has_weights(folder));
  EXPECT_THAT(server.take_log(), Contains(StartsWith("GET")).Times(1));
  EXPECT_EQ(read_file(cache / "refs/refs/pr/1"), second_commit);
}

TEST_F(hub, restores_a_deleted_blob) {
  download("owner/model");
  fs::remove(blob);
  EXPECT_TRUE(has_weights(download("owner/model")));
}

TEST_F(hub, reports_progress_from_nothing_to_the_whole) {
  std::vector<std::uint64_t> done;
  const auto note = [&](const progress& state) {
    if (state.label != "model.safetensors") return;
    EXPECT_EQ(state.total_bytes, 1'000'000U);
    done.push_back(state.done_bytes);
  };
  download("owner/model", {.events = {.on_progress = note}});
  ASSERT_GE(done.size(), 2U);
  EXPECT_EQ(done.front(), 0U);
  EXPECT_EQ(done.back(), 1'000'000U);
}

TEST_F(hub, an_observer_can_cancel) {
  const auto cancel = [](const progress& state) {
    if (state.label == "model.safetensors") throw std::domain_error("cancelled");
  };
  EXPECT_THROW(download("owner/model", {.events = {.on_progress = cancel}}), std::domain_error);
  expect_no_weights();
  EXPECT_TRUE(has_weights(download("owner/model")));
}

TEST_F(hub, all_shards_come_from_one_commit_while_the_branch_moves) {
  server.push(first_commit, sharded_model("old"));
  tamper_with_storage([&](server_reply&) { server.push(second_commit, sharded_model("new")); });
  const auto folder = download("owner/model");
  EXPECT_EQ(read_file(folder / "1.safetensors"), "one old");
  EXPECT_EQ(read_file(folder / "sub/2.safetensors"), "two old");
  EXPECT_EQ(read_file(download("owner/model") / "sub/2.safetensors"), "two new");
}

TEST_F(hub, refuses_a_mirror_that_ignores_the_commit) {
  server.tamper([](const server_request& request, server_reply& reply) {
    if (request.target.ends_with(".safetensors")) reply.headers["X-Repo-Commit"] = second_commit;
  });
  EXPECT_THAT(downloading(), fails_with("model.safetensors from commit " + second_commit));
  expect_no_weights();
}

TEST_F(hub, does_not_remember_a_bare_404) {
  server.tamper([](const server_request& request, server_reply& reply) {
    if (request.target.ends_with("generation_config.json")) reply = {.status = 404};
  });
  EXPECT_FALSE(fs::exists(download("owner/model") / "generation_config.json"));
  server.tamper({});
  EXPECT_EQ(read_file(download("owner/model") / "generation_config.json"), "generation");
}

TEST_F(hub, resumes_for_as_long_as_each_cut_connection_adds_something) {
  tamper_with_storage([](server_reply& reply) { reply.cut_after_bytes = 200'000; });
  EXPECT_TRUE(has_weights(download("owner/model", noting_warnings())));
  EXPECT_THAT(server.take_log().back(), EndsWith("Range=bytes=800000-"));
  EXPECT_THAT(warnings, Contains(StartsWith("retrying model.safetensors")).Times(4));
}

TEST_F(hub, an_interrupted_download_is_no_model_and_a_later_call_resumes_it) {
  tamper_with_storage([](server_reply& reply) { reply.cut_after_bytes = reply.status == 200 ? 1234 : 0; });
  EXPECT_THAT(downloading(), fails_with("cannot download owner/model", "connection"));
  expect_no_weights();
  server.tamper({});
  server.take_log();
  EXPECT_TRUE(has_weights(download("owner/model")));
  EXPECT_THAT(server.take_log().back(), EndsWith("Range=bytes=1234-"));
}

TEST_F(hub, recovers_from_any_leftover_partial_file) {
  for (const std::string& leftover : {std::string("wrong"), weights_file.bytes, weights_file.bytes + "a"}) {
    fs::remove_all(cache);
    write_file(partial, leftover);
    EXPECT_TRUE(has_weights(download("owner/model"))) << leftover.size();
    EXPECT_FALSE(fs::exists(partial));
  }
}

TEST_F(hub, starts_again_when_the_server_cannot_resume) {
  write_file(partial, "aaaa");
  tamper_with_storage([](server_reply& reply) { reply = {.body = weights_file.bytes}; });
  EXPECT_TRUE(has_weights(download("owner/model")));
}

TEST_F(hub, a_checksum_serves_where_no_size_is_given) {
  write_file(partial, weights_file.bytes + "a");
  server.tamper([](const server_request&, server_reply& reply) { reply.headers.erase("X-Linked-Size"); });
  EXPECT_TRUE(has_weights(download("owner/model")));
  server.push(second_commit, sharded_model("new"));
  fs::remove_all(cache);
  EXPECT_THAT(downloading(), fails_with("neither a size nor a checksum for 1.safetensors"));
}

TEST_F(hub, refuses_contents_that_are_not_what_was_announced) {
  tamper_with_storage([](server_reply& reply) { reply.body[5] = 'b'; });
  EXPECT_THAT(downloading(), fails_with("model.safetensors does not match its checksum"));
  tamper_with_storage([](server_reply& reply) { reply.body += 'a'; });
  EXPECT_THAT(downloading(), fails_with("longer than the 1000000 bytes"));
  tamper_with_storage([](server_reply& reply) { reply = {.body = "aaa"}; });
  EXPECT_THAT(downloading(), fails_with("ends after 3 of 1000000 bytes"));
  tamper_with_storage([](server_reply& reply) { reply.headers["Content-Range"] = "bytes 7-999999/1000000"; });
  EXPECT_THAT(downloading(), fails_with("asked to start at byte 3"));
  expect_no_weights();

  server.push(second_commit, {{"config.json", {"[]", config_file.etag}}});
  fs::remove_all(cache);
  EXPECT_THAT(downloading(), fails_with("config.json does not match its checksum"));
}

// A limit on the size of files makes writes fail part of the way, as a full disk does.
TEST_F(hub, a_failed_write_leaves_no_model) {
  rlimit original = {};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &original), 0);
  const rlimit small = {50'000, original.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  const bool failed =
      testing::Matches(fails_with("cannot write", ".incomplete", "File too large"))(downloading());
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &original), 0);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(failed);
  expect_no_weights();
  EXPECT_TRUE(has_weights(download("owner/model")));
}

TEST_F(hub, refuses_at_once_a_file_larger_than_the_disk) {
  server.tamper([](const server_request&, server_reply& reply) {
    if (reply.status == 302) reply.headers["X-Linked-Size"] = "9000000000000000000";
  });
  EXPECT_THAT(downloading(), fails_with("needs 9000000000000000000 more bytes"));
}

TEST_F(hub, racing_downloads_fetch_each_file_once) {
  std::array<std::future<bool>, 4> racers;
  for (auto& racer : racers)
    racer = std::async(std::launch::async, [] { return has_weights(download("owner/model")); });
  for (auto& racer : racers) EXPECT_TRUE(racer.get());
  EXPECT_THAT(server.take_log(), Contains(StartsWith("GET /storage/")).Times(1));
}

TEST_F(hub, waits_for_the_lock_that_huggingface_hub_takes) {
  const auto path = home / "hf/hub/.locks/models--owner--model" / (weights_file.etag + ".lock");
  write_file(path, "");
  detail::file_descriptor other(::open(path.c_str(), O_RDWR));
  ASSERT_EQ(::flock(other.get(), LOCK_EX), 0);
  const auto finish_other = [&](std::string_view warning) {
    EXPECT_THAT(warning, HasSubstr("waiting for another download"));
    write_file(blob, weights_file.bytes);
    fs::remove(path);
    other = detail::file_descriptor(-1);
  };
  EXPECT_TRUE(has_weights(download("owner/model", {.events = {.on_warning = finish_other}})));
  EXPECT_THAT(server.take_log(), Each(Not(StartsWith("GET /storage/"))));
}

TEST_F(hub, uses_the_cache_when_the_server_fails) {
  download("owner/model");
  server.take_log();
  set("HF_HUB_ETAG_TIMEOUT", "1");
  for (const server_reply& fault :
       {server_reply{.status = 503}, {.status = 401}, {.hangs = true}, {.body = "Sign in"}}) {
    server.tamper([fault](const server_request&, server_reply& reply) { reply = fault; });
    warnings.clear();
    EXPECT_EQ(download("owner/model", noting_warnings()), snapshot);
    EXPECT_THAT(warnings, ElementsAre(StartsWith("using the cached copy of owner/model")));
    EXPECT_EQ(server.take_log().size(), 1U);
  }
}

TEST_F(hub, keeps_the_old_commit_until_the_new_one_is_whole) {
  download("owner/model");
  server.push(second_commit, sharded_model("new"));
  server.tamper([](const server_request& request, server_reply& reply) {
    if (request.target.ends_with("2.safetensors")) reply = {.status = 503};
  });
  EXPECT_EQ(download("owner/model"), snapshot);
  EXPECT_EQ(read_file(cache / "refs/main"), first_commit);
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(downloading({.revision = second_commit}), fails_with("lacks sub/2.safetensors"));
}

TEST_F(hub, retries_a_busy_or_stalled_server) {
  set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
  server.tamper([count = 0](const server_request&, server_reply& reply) mutable {
    if (++count == 1) reply = {.status = 429};
    reply.hangs = count == 3;
  });
  EXPECT_TRUE(has_weights(download("owner/model", noting_warnings())));
  EXPECT_THAT(warnings, ElementsAre(StartsWith("retrying config.json")));
}

TEST_F(hub, waits_as_long_as_the_server_asks) {
  const auto refuse_once = [&](const char* header, const char* value) {
    server.tamper([=, count = 0](const server_request&, server_reply& reply) mutable {
      if (++count == 1) reply = {429, {{header, value}}};
    });
  };
  refuse_once("RateLimit", R"("resolvers"; r=0; t=4000)");
  EXPECT_THAT(downloading(), fails_with("429", "try again in 4000 s"));
  refuse_once("Retry-After", "1");
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(has_weights(download("owner/model", noting_warnings())));
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::seconds(1));
  EXPECT_THAT(warnings, ElementsAre(StartsWith("waiting for 1 s")));
}

TEST_F(hub, offline_mode_makes_no_request) {
  download("owner/model", {.files = hub_files::config});
  server.take_log();
  set("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(download("owner/model", {.files = hub_files::config}), snapshot);
  EXPECT_THAT(downloading({.files = hub_files::tokenizer}), fails_with("HF_HUB_OFFLINE", "tokenizer.json"));
  EXPECT_THAT(downloading(), fails_with("lacks model.safetensors"));
  EXPECT_THAT(server.take_log(), IsEmpty());
}

TEST_F(hub, the_token_goes_to_the_endpoint_and_never_to_storage) {
  set("HF_TOKEN", "secret");
  server.tamper([](const server_request& request, server_reply& reply) {
    constexpr std::string_view old_name = "/renamed";
    if (request.target.starts_with(old_name)) {
      reply = {307, {{"Location", "/owner/model" + request.target.substr(old_name.size())}}};
    }
  });
  EXPECT_TRUE(has_weights(download("renamed")));
  const auto log = server.take_log();
  EXPECT_THAT(log, Contains(StartsWith("GET /storage/")));
  for (const auto& line : log) {
    EXPECT_EQ(line.ends_with("Authorization=Bearer secret"), !line.starts_with("GET /storage/")) << line;
  }
}

TEST_F(hub, finds_the_token_where_huggingface_hub_does) {
  const auto request = [&] {
    download("owner/model", {.files = hub_files::config});
    return server.take_log().front();
  };
  EXPECT_THAT(request(), Not(HasSubstr("Authorization")));
  write_file(home / "hf/token", "from-home\r\n");
  EXPECT_THAT(request(), EndsWith("Bearer from-home"));
  write_file(home / "elsewhere", "from-path");
  set("HF_TOKEN_PATH", "~/elsewhere");
  EXPECT_THAT(request(), EndsWith("Bearer from-path"));
  set("HF_TOKEN", "from-variable");
  EXPECT_THAT(request(), EndsWith("Bearer from-variable"));
  set("HF_TOKEN", "two\nlines");
  EXPECT_THAT(downloading(), AllOf(fails_with("HF_TOKEN", "line break"), Not(fails_with("lines"))));
  set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  EXPECT_THAT(request(), Not(HasSubstr("Authorization")));
}

TEST_F(hub, finds_the_cache_where_huggingface_hub_does) {
  const auto root = [] {
    return download("owner/model", {.files = hub_files::config}).parent_path().parent_path().parent_path();
  };
  set("HF_HOME", "");
  EXPECT_EQ(root(), home / ".cache/huggingface/hub");
  set("XDG_CACHE_HOME", home / "xdg");
  EXPECT_EQ(root(), home / "xdg/huggingface/hub");
  set("HF_HOME", "~/moved");
  EXPECT_EQ(root(), home / "moved/hub");
  set("SCRATCH", "fast disk");
  set("HF_HOME", "$HOME/${SCRATCH}_é/$SCRATCH$/$NOT_SET_ANYWHERE/${SCRATCH");
  EXPECT_EQ(root(), home / "fast disk_é/fast disk$/$NOT_SET_ANYWHERE/${SCRATCH/hub");
  set("HF_HUB_CACHE", "./relative/");
  EXPECT_EQ(read_file(root() / "models--owner--model/snapshots" / first_commit / "config.json"), "{}");
  EXPECT_TRUE(fs::equivalent(root(), home / "relative"));
}

TEST_F(hub, explains_bad_settings) {
  write_file(home / "file", "");
  set("HF_HUB_CACHE", home / "file");
  EXPECT_THAT(downloading(), fails_with("cannot download owner/model", "Not a directory"));
  set("HF_HUB_ETAG_TIMEOUT", "soon");
  EXPECT_THAT(downloading(), fails_with("HF_HUB_ETAG_TIMEOUT is 'soon'"));
  set("HF_HUB_ETAG_TIMEOUT", "1500000000");
  set("HF_ENDPOINT", server.url().substr(std::string_view("http://").size()));
  EXPECT_THAT(downloading(), fails_with("HF_ENDPOINT", "expected an http"));
}

TEST_F(hub, explains_what_the_server_refuses) {
  EXPECT_THAT([] { download("owner/typo"); }, fails_with("owner/typo", "check the name", "set HF_TOKEN"));
  EXPECT_THAT(downloading({.revision = "v9"}), fails_with("no revision 'v9'"));
  server.push(first_commit, {});
  EXPECT_THAT(downloading(), fails_with("no config.json"));
  server.push(second_commit, {{"config.json", config_file}});
  EXPECT_THAT(downloading(), fails_with("has no model.safetensors"));
  server.tamper(
      [](const server_request&, server_reply& reply) { reply = {403, {{"X-Error-Code", "GatedRepo"}}}; });
  EXPECT_THAT(downloading(), fails_with("gated", server.url() + "/owner/model"));
  server.tamper([](const server_request&, server_reply& reply) {
    reply = {403, {{"X-Error-Message", "Access to this resource is disabled."}}};
  });
  EXPECT_THAT(downloading(), fails_with("403", "is disabled"));
  server.tamper([](const server_request& request, server_reply& reply) {
    reply = {302, {{"Location", request.target}}};
  });
  EXPECT_THAT(downloading(), fails_with("redirects more than"));
}

TEST_F(hub, names_from_the_server_cannot_leave_the_cache) {
  const auto with_header = [&](const std::string& name, const std::string& value) {
    server.tamper([name, value](const server_request&, server_reply& reply) { reply.headers[name] = value; });
    return downloading();
  };
  EXPECT_THAT(with_header("ETag", "\"../../../../escaped\""), fails_with("unusable ETag"));
  EXPECT_THAT(with_header("X-Repo-Commit", "../../../../escaped"), fails_with("X-Repo-Commit"));
  EXPECT_THAT(with_header("Location", "file://" + (home / "escaped").string()),
              fails_with("not HTTP or HTTPS"));
  server.tamper({});
  server.push(second_commit, sharded_model("new", "../../../../../escaped"));
  EXPECT_THAT(downloading(), fails_with("points outside its folder"));
  EXPECT_THAT(names_in(home.path()), ElementsAre("hf"));
}

TEST_F(hub, refuses_bad_names_and_revisions_before_any_request) {
  for (const char* name : {"", "a/b/c", "/a", "a/", "../a", "a--b", "a/b.git", "a b", "a/b?c", "-a", "é"}) {
    EXPECT_THAT([&] { download(name); }, fails_with("is not a Hub name")) << name;
  }
  for (const char* revision : {"", "../x", "/x"}) {
    EXPECT_THAT(downloading({.revision = revision}), fails_with("is not a branch")) << revision;
  }
  EXPECT_THAT(server.take_log(), IsEmpty());
}

TEST_F(hub, find_model_keeps_paths_off_the_network) {
  write_file(home / "models/tiny/config.json", "{}");
  EXPECT_EQ(find_model("models/tiny"), "models/tiny");
  EXPECT_THAT([] { find_model("models/tiny/config.json"); }, fails_with("is a file"));
  EXPECT_THAT([] { find_model(""); }, fails_with("empty"));
  for (const char* typo : {"models/tinny", "./tiny", "../tiny", "~/tiny", "tiny/", "a/b/c", "tiny.gguf"}) {
    EXPECT_THAT([&] { find_model(typo); }, fails_with("cannot open the folder", typo));
  }
  EXPECT_THAT(server.take_log(), IsEmpty());
  EXPECT_EQ(find_model("owner/model"), snapshot);
}

}  // namespace hub_test
