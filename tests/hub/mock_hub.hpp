#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hub/http_server.hpp"

namespace stagecraft::test {

struct hub_file {
  std::string bytes;
  std::string etag;
};

/// Serves the model "owner/model" as the Hub does: small files itself, and safetensors by a redirect to a
/// storage server on another port.
class mock_hub {
 public:
  using files = std::map<std::string, hub_file>;
  using tamperer = std::function<void(const server_request&, server_reply&)>;

  /// Adds a commit and points a branch, spelled as in a URL, at it.
  void push(const std::string& commit, const files& contents, const std::string& branch = "main") {
    const std::scoped_lock lock(mutex_);
    commits_[commit] = contents;
    branches_[branch] = commit;
  }

  /// Lets `change` alter each reply of either server before it is sent.
  void tamper(tamperer change) {
    const std::scoped_lock lock(mutex_);
    change_ = std::move(change);
  }

  /// The requests since the last call, each as "METHOD TARGET[ Range=...][ Authorization=...]".
  std::vector<std::string> take_log() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(log_, {});
  }

  [[nodiscard]] const std::string& url() const { return hub_.url(); }

 private:
  static server_reply refusal(int status, const char* code) {
    return {status, {{"X-Error-Code", code}}, "no"};
  }

  static server_reply contents(const server_request& request, const std::string& bytes) {
    if (!request.headers.contains("Range")) return {.body = bytes};
    const std::size_t first =
        std::stoul(request.headers.at("Range").substr(std::string_view("bytes=").size()));
    if (first >= bytes.size()) return {.status = 416};
    const auto range = fmt::format("bytes {}-{}/{}", first, bytes.size() - 1, bytes.size());
    return {206, {{"Content-Range", range}}, bytes.substr(first)};
  }

  /// Splits "PREFIX/FIRST/REST" into FIRST and REST.
  static std::pair<std::string, std::string> split_after(std::string_view prefix, const std::string& target) {
    const std::size_t slash = target.find('/', prefix.size());
    return {target.substr(prefix.size(), slash - prefix.size()), target.substr(slash + 1)};
  }

  server_reply resolve(const server_request& request) {
    constexpr std::string_view prefix = "/owner/model/resolve/";
    if (!request.target.starts_with(prefix)) return refusal(401, "RepoNotFound");
    const auto [revision, name] = split_after(prefix, request.target);
    const std::string commit = branches_.contains(revision) ? branches_[revision] : revision;
    if (!commits_.contains(commit)) return refusal(404, "RevisionNotFound");

    server_reply reply = refusal(404, "EntryNotFound");
    if (const auto found = commits_[commit].find(name); found != commits_[commit].end()) {
      const auto& [bytes, etag] = found->second;
      if (name.ends_with(".safetensors")) {
        reply = {302,
                 {{"Location", fmt::format("{}/storage/{}/{}", storage_.url(), commit, name)},
                  {"X-Linked-Etag", '"' + etag + '"'},
                  {"X-Linked-Size", std::to_string(bytes.size())},
                  {"ETag", "\"of-the-redirect\""}},
                 "Found"};
      } else {
        reply = contents(request, bytes);
        reply.headers["ETag"] = "W/\"" + etag + '"';
      }
    }
    reply.headers["X-Repo-Commit"] = commit;
    return reply;
  }

  server_reply answer(const server_request& request) {
    const std::scoped_lock lock(mutex_);
    log_.push_back(request.method + " " + request.target);
    for (const char* name : {"Range", "Authorization"}) {
      if (request.headers.contains(name))
        log_.back() += fmt::format(" {}={}", name, request.headers.at(name));
    }
    server_reply reply;
    if (request.target.starts_with("/storage/")) {
      const auto [commit, name] = split_after("/storage/", request.target);
      reply = contents(request, commits_.at(commit).at(name).bytes);
    } else {
      reply = resolve(request);
    }
    if (change_) change_(request, reply);
    return reply;
  }

  std::recursive_mutex mutex_;  // A tamperer may push.
  std::map<std::string, files> commits_;
  std::map<std::string, std::string> branches_;
  tamperer change_;
  std::vector<std::string> log_;
  http_server storage_{[this](const server_request& request) { return answer(request); }};
  http_server hub_{[this](const server_request& request) { return answer(request); }};
};

}  // namespace stagecraft::test
