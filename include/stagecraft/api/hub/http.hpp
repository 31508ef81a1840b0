#pragma once

#include <curl/curl.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/api/hub/environment.hpp"
#include "stagecraft/api/hub/header_text.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// The network or the server failed, so a cached copy may stand in.
class remote_error : public error {
 public:
  using error::error;
};

/// A failure that may not happen again.
class transient_error : public remote_error {
 public:
  explicit transient_error(const std::string& message, std::uint64_t seconds = 0)
      : remote_error(message), wait_seconds(seconds) {}

  std::uint64_t wait_seconds;  ///< That the server asks for before the next try.
};

/// Frees what a C library allocated.
template <auto Free>
struct call_to_free {
  void operator()(auto* pointer) const { Free(pointer); }
};

using curl_text = std::unique_ptr<char, call_to_free<curl_free>>;

/// "SCHEME://HOST:PORT", with the port always written; empty unless `url` is HTTP or HTTPS.
inline std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, call_to_free<curl_url_cleanup>> parts(curl_url());
  if (curl_url_set(parts.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parts.get(), which, &text, CURLU_DEFAULT_PORT);
    const curl_text owner(text);
    return lowercased(text == nullptr ? "" : text);
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return {};
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

struct http_response {
  long status = 0;
  std::map<std::string, std::string> headers;  ///< By lower-case name.
  std::string redirect_url;                    ///< Absolute; empty unless this is a redirect.

  /// Empty when absent.
  [[nodiscard]] std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string() : found->second;
  }

  [[nodiscard]] bool succeeded() const { return status / 100 == 2; }
};

struct http_request {
  std::string url;
  std::string bearer_token = {};
  std::uint64_t from_byte = 0;

  /// Limits the whole of a HEAD request, but only the pauses of a GET.
  long timeout_seconds = 0;

  /// Takes each piece of a successful response's body, and may throw. Without it the request is a HEAD.
  std::function<void(const http_response&, std::string_view)> on_body = {};
};

/// Makes one request at a time, reusing connections. It follows no redirect, which leaves the caller to
/// decide where a token may go.
class http_session {
 public:
  http_session() {
    // Older versions of libcurl must not be initialised by two threads at once.
    static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
    if (started == CURLE_OK) handle_.reset(curl_easy_init());
    require(handle_ != nullptr, "cannot start libcurl");
  }

  /// Percent-encodes every character that has a meaning in a URL, the slash too.
  [[nodiscard]] std::string escape(const std::string& text) const {
    const curl_text escaped(curl_easy_escape(handle_.get(), text.c_str(), 0));
    require(escaped != nullptr, "libcurl cannot encode '{}'", text);
    return escaped.get();
  }

  /// Returns a response of any status; throws `remote_error` if none arrives whole.
  http_response send(const http_request& request) {
    const std::string origin = origin_of(request.url);
    if (origin.empty()) throw remote_error("the server redirects to an address that is not HTTP or HTTPS");

    exchange state{.request = request, .handle = handle_.get()};
    configure(state);
    const CURLcode result = curl_easy_perform(handle_.get());
    if (state.thrown) std::rethrow_exception(state.thrown);
    if (result != CURLE_OK) {
      const auto message = fmt::format("the connection to {} failed: {}", origin,
                                       state.problem[0] != '\0' ? state.problem : curl_easy_strerror(result));
      if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
        throw remote_error(message + "; SSL_CERT_FILE names the certificates to trust");
      }
      throw transient_error(message);
    }
    const char* redirect_url = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &redirect_url);
    if (redirect_url != nullptr) state.response.redirect_url = redirect_url;
    return std::move(state.response);
  }

 private:
  /// Resets the handle on leaving, as libcurl would otherwise keep pointers into this.
  struct exchange {
    const http_request& request;
    CURL* handle;
    http_response response = {};
    std::exception_ptr thrown = {};
    char problem[CURL_ERROR_SIZE] = {};

    ~exchange() { curl_easy_reset(handle); }

    void take_header(std::string_view line) {
      if (line.starts_with("HTTP/")) response = {};  // A proxy's or an interim response came first.
      curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
      if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
        response.headers[lowercased(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
      }
    }

    void take_body(std::string_view bytes) const {
      if (response.succeeded()) request.on_body(response, bytes);
    }
  };

  /// An exception must not unwind through libcurl, so it is kept for `send` to throw.
  template <auto Member>
  static std::size_t callback(char* data, std::size_t /*one*/, std::size_t size, void* context) noexcept {
    auto& state = *static_cast<exchange*>(context);
    try {
      (state.*Member)({data, size});
      return size;
    } catch (...) {
      state.thrown = std::current_exception();
      return 0;
    }
  }

  void set(CURLoption option, auto value) {
    const CURLcode result = curl_easy_setopt(handle_.get(), option, value);
    require(result == CURLE_OK, "libcurl refuses option {}: {}", static_cast<int>(option),
            curl_easy_strerror(result));
  }

  void configure(exchange& state) {
    const http_request& request = state.request;
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "stagecraft");
    set(CURLOPT_ACCEPT_ENCODING, "identity");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_ERRORBUFFER, state.problem);
    set(CURLOPT_HEADERFUNCTION, &callback<&exchange::take_header>);
    set(CURLOPT_HEADERDATA, &state);
    set(CURLOPT_CONNECTTIMEOUT, request.timeout_seconds);
    if (request.on_body) {
      set(CURLOPT_WRITEFUNCTION, &callback<&exchange::take_body>);
      set(CURLOPT_WRITEDATA, &state);
      set(CURLOPT_LOW_SPEED_LIMIT, 1L);
      set(CURLOPT_LOW_SPEED_TIME, request.timeout_seconds);
    } else {
      set(CURLOPT_NOBODY, 1L);
      set(CURLOPT_TIMEOUT, request.timeout_seconds);
    }
    if (request.from_byte > 0) set(CURLOPT_RANGE, fmt::format("{}-", request.from_byte).c_str());
    if (!request.bearer_token.empty()) {
      set(CURLOPT_HTTPAUTH, static_cast<long>(CURLAUTH_BEARER));
      set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
    }
    if (!certificate_file_.empty()) set(CURLOPT_CAINFO, certificate_file_.c_str());
    if (!certificate_folder_.empty()) set(CURLOPT_CAPATH, certificate_folder_.c_str());
  }

  std::unique_ptr<CURL, call_to_free<curl_easy_cleanup>> handle_;
  std::string certificate_file_ = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  std::string certificate_folder_ = variable({"SSL_CERT_DIR"});
};

}  // namespace stagecraft::detail
