#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

/// An HTTP/1.1 server for replies that take a while. Only http.cpp compiles Beast.
namespace cli {

struct http_request {
  std::string method;
  std::string path;
  std::string authorization;
  bool has_origin = false;  ///< A browser sent it for some web page.
  std::string body = {};
};

/// A reply, or a piece of one. The first piece's status, type and headers count.
struct http_output {
  std::string bytes;
  int status = 200;
  std::string_view type = "application/json";
  bool is_last = true;
  std::string_view headers = {};  ///< Further lines, each with its CRLF.
};

/// Work for one request. It is destroyed as soon as its client has gone.
class http_reply {
 public:
  http_reply() = default;
  http_reply(const http_reply&) = delete;
  http_reply& operator=(const http_reply&) = delete;
  virtual ~http_reply() = default;

  /// Called whenever the client has taken all the earlier pieces. Empty means that `wake` will be called.
  virtual std::optional<http_output> poll() = 0;
};

class http_service {
 public:
  http_service() = default;
  http_service(const http_service&) = delete;
  http_service& operator=(const http_service&) = delete;
  virtual ~http_service() = default;

  /// Answers from the header alone, if it can. It must be quick.
  virtual std::optional<http_output> answer_at_once(const http_request& header) = 0;
  /// Runs on a worker. Any thread may call `wake` while the reply lives.
  virtual std::unique_ptr<http_reply> start(const http_request& request, std::function<void()> wake) = 0;
  virtual http_output describe(int status, std::string_view problem) = 0;
  /// Hears of each reply as it begins.
  virtual void count(int status) = 0;
};

struct http_options {
  std::string host = "127.0.0.1";
  int port = 8000;  ///< 0 takes any that is free.
  std::size_t max_body_bytes = std::size_t{8} << 20U;
  int max_connections = 4096;
  /// For a header to come, then for its body, and for the client to take each piece of the reply.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  std::chrono::milliseconds drain_time = std::chrono::seconds(30);
  bool handles_signals = false;  ///< SIGTERM and SIGINT call `stop`.
};

class http_server {
 public:
  /// Listens at once. The service must outlive it.
  http_server(http_service& service, const http_options& options);
  http_server(const http_server&) = delete;
  http_server& operator=(const http_server&) = delete;
  ~http_server();

  [[nodiscard]] int port() const;
  /// Serves on the calling thread until it has stopped.
  void run();
  /// From any thread. Takes no more requests, and gives those under way `drain_time`; a second call, none.
  void stop();

 private:
  struct listener;
  class connection;

  std::unique_ptr<listener> listener_;
};

}  // namespace cli
