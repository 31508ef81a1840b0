#include "openai.hpp"

#include <openssl/crypto.h>
#include <strings.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "call_reader.hpp"
#include "completion_reply.hpp"

namespace cli {
namespace {

class fixed_reply final : public http_reply {
 public:
  explicit fixed_reply(http_output output) : output_(std::move(output)) {}

  std::optional<http_output> poll() override { return output_; }

 private:
  http_output output_;
};

class openai_service final : public http_service {
 public:
  openai_service(stagecraft::language_model& llm, std::string model_name, std::string api_key)
      : llm_(llm), name_(std::move(model_name)), key_(std::move(api_key)), formats_(llm) {}

  std::optional<http_output> answer_at_once(const http_request& header) override try {
    const std::string& path = header.path;
    if (path != "/health") authorize(header);
    const bool completes = path == "/v1/completions" || path == "/v1/chat/completions";
    const bool names_model = path.starts_with("/v1/models/");
    if (!completes && !names_model && path != "/health" && path != "/metrics" && path != "/v1/models")
      throw api_error(404, fmt::format("there is nothing at {:.100}", path));
    if (completes ? header.method != "POST" : header.method != "GET" && header.method != "HEAD")
      return api_error(405, fmt::format("{:.100} takes {}", path, completes ? "POST" : "GET"))
          .output(completes ? "Allow: POST\r\n" : "Allow: GET, HEAD\r\n");
    if (completes) return std::nullopt;
    if (path == "/metrics")
      return http_output{counts_->text(llm_.stats(), llm_.info().limits.pages), 200,
                         "text/plain; version=0.0.4"};
    if (path == "/health") {
      if (const auto problem = llm_.problem()) throw stagecraft::engine_stopped(*problem);
      return http_output{R"({"status":"ok"})"};
    }
    const json model{{"id", name_},
                     {"object", "model"},
                     {"created", started_},
                     {"owned_by", "stagecraft"},
                     {"max_model_len", llm_.info().max_context}};
    if (!names_model) return http_output{text_of({{"object", "list"}, {"data", json::array({model})}})};
    require_model(unescaped(path.substr(std::string_view("/v1/models/").size())));
    return http_output{text_of(model)};
  } catch (const std::exception&) {
    return api_error::from(std::current_exception(), 400).output();
  }

  std::unique_ptr<http_reply> start(const http_request& request, std::function<void()> wake) override try {
    const json document = parse_screened(request.body);
    fields body(document, "");
    if (body.find("model") != nullptr) require_model(body.text("model"));
    call_reader reader(llm_, formats_, body);
    api_call call =
        request.path == "/v1/completions" ? std::move(reader).completion() : std::move(reader).chat();
    return std::make_unique<completion_reply>(llm_, std::move(call), name_, counts_, std::move(wake));
  } catch (const std::exception&) {
    return std::make_unique<fixed_reply>(api_error::from(std::current_exception(), 400).output());
  }

  http_output describe(int status, std::string_view problem) override {
    return api_error(status, std::string(problem)).output();
  }

  void count(int status) override { counts_->count_response(status); }

 private:
  /// Empty for another scheme. A scheme's name may be in any case.
  static std::string_view bearer_token(const std::string& authorization) {
    constexpr std::size_t scheme_size = 7;
    if (strncasecmp(authorization.c_str(), "Bearer ", scheme_size) != 0) return {};
    return std::string_view(authorization)
        .substr(std::min(authorization.find_first_not_of(' ', scheme_size), authorization.size()));
  }

  void authorize(const http_request& header) const {
    // Any page that the user visits could otherwise use a server on loopback.
    if (key_.empty() && header.has_origin)
      throw api_error(403, "web pages may call only a server that has an API key");
    const std::string_view given = bearer_token(header.authorization);
    if (!key_.empty() &&
        (given.size() != key_.size() || CRYPTO_memcmp(given.data(), key_.data(), given.size()) != 0))
      throw api_error(401, "the API key is missing or wrong", {}, "invalid_api_key");
  }

  void require_model(const std::string& name) const {
    if (name != name_)
      throw api_error(
          404, fmt::format("the model \"{:.100}\" does not exist; this server has \"{}\"", name, name_),
          "model", "model_not_found");
  }

  /// Clients escape the slash in a model's name.
  static std::string unescaped(std::string text) {
    for (std::size_t at = 0; (at = text.find('%', at)) != std::string::npos && at + 2 < text.size(); ++at) {
      unsigned char byte = 0;
      const char* digits = text.data() + at + 1;
      if (std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2)
        text.replace(at, 3, 1, static_cast<char>(byte));
    }
    return text;
  }

  stagecraft::language_model& llm_;
  const std::string name_;
  const std::string key_;
  const std::time_t started_ = std::time(nullptr);
  format_store formats_;
  std::shared_ptr<metrics> counts_ = std::make_shared<metrics>();
};

}  // namespace

std::unique_ptr<http_service> make_openai_service(stagecraft::language_model& llm, std::string model_name,
                                                  std::string api_key) {
  return std::make_unique<openai_service>(llm, std::move(model_name), std::move(api_key));
}

}  // namespace cli
