#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/api/hub/environment.hpp"
#include "stagecraft/api/hub/header_text.hpp"
#include "stagecraft/api/hub/http.hpp"
#include "stagecraft/api/hub/names.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// What the server says of one file. `commit` and `etag` are safe to use in paths.
struct remote_file {
  std::string name;
  bool exists = false;
  std::string commit = {};  ///< May be empty if the file does not exist: some mirrors answer a bare 404.
  std::string etag = {};
  std::optional<std::uint64_t> size_bytes = {};
};

/// One model on the Hub or on a mirror of it. Uses only the `resolve` route, which is all that some mirrors
/// serve. Failures are `remote_error`s.
class hub_repository {
 public:
  explicit hub_repository(std::string_view name) : name_(name) {
    require(!origin_.empty(), "HF_ENDPOINT is '{}'; expected an http:// or https:// address", endpoint_);
  }

  remote_file describe(const std::string& revision, const std::string& file_name) {
    const auto response = send({.url = url_of(revision, file_name), .timeout_seconds = describe_seconds_});
    remote_file file{.name = file_name, .commit = response.header("x-repo-commit")};
    if (!is_commit_hash(file.commit)) file.commit.clear();

    const std::string code = response.header("x-error-code");
    if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return file;
    if (response.redirect_url.empty() && !response.succeeded()) refuse(response, revision, file_name);
    if (file.commit.empty()) {
      throw remote_error(fmt::format("{} gives no valid X-Repo-Commit header for {}; is it a Hub endpoint?",
                                     origin_, file_name));
    }

    // The ordinary headers of a redirect describe the redirect, not the file.
    const auto either = [&](const char* linked, const char* ordinary) {
      return response.headers.contains(linked) || !response.succeeded() ? response.header(linked)
                                                                        : response.header(ordinary);
    };
    const std::string etag = either("x-linked-etag", "etag");
    file.exists = true;
    file.etag = trimmed(std::string_view(etag).substr(etag.starts_with("W/") ? 2 : 0), "\"");
    file.size_bytes = parse_count(either("x-linked-size", "content-length"));
    if (!is_plain_name(file.etag)) {
      throw remote_error(fmt::format("{} gives {} the unusable ETag '{}'", origin_, file_name, etag));
    }
    return file;
  }

  /// Passes `take` each piece of the file with its offset. The first offset is `from_byte`, or 0 if the
  /// server cannot resume from there.
  void fetch(const remote_file& file, std::uint64_t from_byte,
             const std::function<void(std::uint64_t, std::string_view)>& take) {
    std::optional<std::uint64_t> offset_bytes;
    const auto on_body = [&](const http_response& response, std::string_view bytes) {
      if (!offset_bytes) offset_bytes = first_byte_of(response, from_byte);
      take(*offset_bytes, bytes);
      *offset_bytes += bytes.size();
    };
    const auto response = send({.url = url_of(file.commit, file.name),
                                .from_byte = from_byte,
                                .timeout_seconds = stall_seconds_,
                                .on_body = on_body});
    if (response.status == 416 && from_byte > 0) {
      fetch(file, 0, take);
    } else if (!response.succeeded()) {
      refuse(response, file.commit, file.name);
    }
  }

 private:
  static std::uint64_t first_byte_of(const http_response& response, std::uint64_t from_byte) {
    if (response.status != 206) return 0;
    const std::string range = response.header("content-range");
    if (!range.starts_with(fmt::format("bytes {}-", from_byte))) {
      throw remote_error(
          fmt::format("the server sends '{}' when asked to start at byte {}", range, from_byte));
    }
    return from_byte;
  }

  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& file_name) const {
    std::string url = fmt::format("{}/{}/resolve/{}", endpoint_, name_, session_.escape(revision));
    for (const auto& part : std::filesystem::path(file_name)) url += "/" + session_.escape(part.string());
    return url;
  }

  /// Follows redirects, giving the token to the endpoint's own origin alone. A HEAD request stops at a
  /// redirect that describes the file, since the storage behind it knows neither the commit nor the Hub's
  /// ETag.
  http_response send(http_request request) {
    constexpr int max_redirects = 10;
    for (int redirects = 0; redirects <= max_redirects; ++redirects) {
      request.bearer_token = origin_of(request.url) == origin_ ? token_ : "";
      auto response = session_.send(request);
      const bool describes_file = !request.on_body && response.headers.contains("x-linked-etag");
      if (response.redirect_url.empty() || describes_file) return response;
      request.url = std::move(response.redirect_url);
    }
    throw remote_error(fmt::format("{} redirects more than {} times", origin_, max_redirects));
  }

  /// A spent quota reads `RateLimit: "resolvers";r=0;t=SECONDS`. As in huggingface_hub, a date is not read.
  static std::uint64_t seconds_to_wait(const http_response& response) {
    std::string limit = response.header("ratelimit");
    std::erase(limit, ' ');
    constexpr std::string_view spent = ";r=0;t=";
    const std::size_t at = limit.find(spent);
    if (at == std::string::npos) return parse_count(response.header("retry-after")).value_or(0);
    limit.erase(0, at + spent.size());
    return parse_count(limit.substr(0, limit.find_first_of(";,"))).value_or(0);
  }

  [[noreturn]] void refuse(const http_response& response, std::string_view revision,
                           std::string_view file_name) const {
    const std::string code = response.header("x-error-code");
    std::string reason = response.header("x-error-message");
    std::erase_if(reason, [](char byte) { return byte < ' ' || byte > '~'; });
    auto answer = fmt::format("{} answers {} for {}", origin_, response.status, file_name);
    if (!reason.empty()) answer += fmt::format(" ({:.200})", reason);
    const char* const advice = token_.empty() ? "set HF_TOKEN" : "check that your token gives access to it";
    if (response.status >= 500 || response.status == 408 || response.status == 429) {
      throw transient_error(answer, seconds_to_wait(response));
    }
    if (code == "RevisionNotFound") throw remote_error(fmt::format("it has no revision '{}'", revision));
    if (code == "GatedRepo") {
      throw remote_error(
          fmt::format("it is gated; accept its terms at {}/{} and {}", endpoint_, name_, advice));
    }
    // The Hub answers 401 for a model that does not exist, so as not to reveal private ones.
    if (code == "RepoNotFound" || response.status == 401 || response.status == 403) {
      throw remote_error(fmt::format("{}; check the name and, if the model is private, {}", answer, advice));
    }
    throw remote_error(answer);
  }

  std::string name_;
  std::string endpoint_ = hub_endpoint();
  std::string origin_ = origin_of(endpoint_);
  std::string token_ = hub_token();
  long describe_seconds_ = timeout_variable("HF_HUB_ETAG_TIMEOUT");
  long stall_seconds_ = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT");
  http_session session_;
};

}  // namespace stagecraft::detail
