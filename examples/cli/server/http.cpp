// clang-format off
#include <utility>  // Asio 1.74 uses std::exchange without it.
// clang-format on

#define BOOST_ASIO_NO_DEPRECATED  // Its calls then give an error code once, and not as their result too.

#include "http.hpp"

#include <fmt/chrono.h>

#include <algorithm>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <csignal>
#include <ctime>
#include <exception>
#include <set>

#include "stagecraft/core/require.hpp"

namespace cli {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

/// Its changing members, like a connection's, belong to the thread that runs `io`.
struct http_server::listener {
  static constexpr int worker_threads = 4;

  listener(http_service& served, http_options given) : service(served), options(std::move(given)) {}

  void accept();
  void stop();
  void forget(const std::shared_ptr<connection>& closed);

  http_service& service;
  const http_options options;
  asio::io_context io{1};
  tcp::acceptor acceptor{io};
  asio::steady_timer timer{io};  ///< Pauses accepting, or ends the drain.
  asio::signal_set signals{io};
  asio::thread_pool workers{worker_threads};
  std::set<std::shared_ptr<connection>> connections;
  std::size_t upload_bytes = 0;
  int starting = 0;  ///< Requests that the workers have, or will. Their clients may have gone.
  int port = 0;
  bool is_draining = false;

 private:
  void end_if_drained();
};

class http_server::connection : public std::enable_shared_from_this<connection> {
 public:
  connection(listener& owner, tcp::socket socket)
      : owner_(owner), socket_(std::move(socket)), timer_(owner.io) {}

  void open() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    await_request();
    listen();
  }

  [[nodiscard]] bool is_idle() const { return phase_ == phase::header || phase_ == phase::lingering; }

  void close() {
    if (phase_.exchange(phase::closed) == phase::closed) return;
    reply_.reset();
    if (!is_with_worker_) release_upload();
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
    owner_.forget(shared_from_this());
  }

 private:
  enum class phase : std::uint8_t { header, body, replying, lingering, closed };

  static constexpr std::size_t max_header_bytes = 16 << 10;
  /// The most input that waits unparsed, and the largest body that is always taken.
  static constexpr std::size_t buffer_bytes = 64 << 10;
  static constexpr std::size_t largest_uploads_at_once = 32;

  /// A read is pending in every phase, so that a client's leaving shows at once.
  void listen() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](error_code problem) {
      if (self->phase_ != phase::closed) problem ? self->close() : self->read();
    });
  }

  void read() {
    error_code problem;
    const std::size_t size = std::clamp<std::size_t>(socket_.available(problem), 512, buffer_bytes);
    input_.commit(socket_.read_some(input_.prepare(size), problem));
    if (problem && problem != asio::error::would_block) return close();
    if (phase_ == phase::lingering || (phase_ == phase::replying && !keeps_alive_)) input_.clear();
    parse();
    input_.size() > buffer_bytes ? close() : listen();
  }

  void await_request() {
    phase_ = phase::header;
    parser_.emplace();
    parser_->header_limit(max_header_bytes);
    parser_->body_limit(owner_.options.max_body_bytes);
    has_begun_ = keeps_alive_ = is_head_ = false;
    expire_after(owner_.options.timeout);
    parse();
  }

  void parse() {
    while ((phase_ == phase::header || phase_ == phase::body) && input_.size() > 0) {
      error_code problem;
      input_.consume(parser_->put(input_.data(), problem));
      if (problem == http::error::need_more) return;
      if (problem == http::error::body_limit)
        return refuse(
            413, fmt::format("the body is larger than the limit of {} bytes", owner_.options.max_body_bytes));
      if (problem)
        return refuse(problem == http::error::header_limit ? 431 : 400,
                      "the request is not valid HTTP: " + problem.message());
      if (phase_ == phase::header && parser_->is_header_done()) take_header();
      // A chunked body's size shows only as it comes.
      if (phase_ == phase::body && !reserve_upload(parser_->get().body().size())) return;
      if (phase_ == phase::body && parser_->is_done()) hand_over();
    }
  }

  void take_header() {
    const auto& header = parser_->get();
    const std::string target(header.target());
    request_ = {std::string(header.method_string()), target.substr(0, target.find('?')),
                std::string(header[http::field::authorization]), header.count(http::field::origin) > 0};
    is_chunked_ = header.version() >= 11;
    is_head_ = header.method() == http::verb::head;
    if (std::ssize(owner_.connections) > owner_.options.max_connections)
      return refuse(503, "the server has too many connections");
    if (const auto output = owner_.service.answer_at_once(request_)) {
      keeps_alive_ = is_chunked_ && parser_->is_done() && parser_->keep_alive();
      return send(*output);
    }
    if (!reserve_upload(parser_->content_length().value_or(0))) return;
    if (boost::beast::iequals(header[http::field::expect], "100-continue")) {
      error_code ignored;  // A client that does not get it sends its body after a pause.
      socket_.write_some(asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")), ignored);
    }
    phase_ = phase::body;
    expire_after(owner_.options.timeout);
  }

  void hand_over() {
    if (owner_.starting >= owner_.options.max_connections) return refuse(503, "the server is too far behind");
    ++owner_.starting;
    phase_ = phase::replying;
    timer_.cancel();
    keeps_alive_ = is_chunked_ && parser_->keep_alive();
    request_.body = std::move(parser_->get().body());
    is_with_worker_ = true;
    asio::post(owner_.workers,
               [self = shared_from_this(), busy = asio::make_work_guard(owner_.io)]() mutable {
                 std::shared_ptr<http_reply> reply = self->start_reply();
                 asio::post(busy.get_executor(),
                            [self = std::move(self), reply = std::move(reply)] { self->adopt(reply); });
               });
  }

  /// On a worker. Null if the client has gone, or the service fails.
  std::shared_ptr<http_reply> start_reply() try {
    if (phase_ == phase::closed) return nullptr;
    return owner_.service.start(std::exchange(request_, {}),
                                [io = owner_.io.get_executor(), weak = weak_from_this()] {
                                  asio::post(io, [weak] {
                                    if (const auto alive = weak.lock()) alive->pump();
                                  });
                                });
  } catch (const std::exception&) {
    return nullptr;
  }

  void adopt(std::shared_ptr<http_reply> reply) {
    is_with_worker_ = false;
    --owner_.starting;
    release_upload();
    if (phase_ == phase::closed) return;
    if (!reply) return refuse(500, "the server could not start the request");
    reply_ = std::move(reply);
    pump();
  }

  /// False if it has refused the request.
  bool reserve_upload(std::size_t size) {
    if (size <= std::max(buffer_bytes, upload_bytes_)) return true;
    owner_.upload_bytes += size - std::exchange(upload_bytes_, size);
    if (owner_.upload_bytes <= largest_uploads_at_once * owner_.options.max_body_bytes) return true;
    refuse(503, "the server has too many uploads");
    return false;
  }

  void release_upload() { owner_.upload_bytes -= std::exchange(upload_bytes_, 0); }

  void pump() {
    if (!reply_ || !output_.empty()) return;
    try {
      if (const auto output = reply_->poll()) send(*output);
    } catch (const std::exception&) {
      close();
    }
  }

  void refuse(int status, std::string_view problem) {
    keeps_alive_ = false;
    release_upload();
    send(owner_.service.describe(status, problem));
  }

  std::string header_of(const http_output& first) {
    owner_.service.count(first.status);
    keeps_alive_ = keeps_alive_ && !owner_.is_draining;
    is_chunked_ = is_chunked_ && !first.is_last;
    const auto reason = http::obsolete_reason(http::int_to_status(first.status));
    return fmt::format(
        "HTTP/1.1 {} {}\r\nDate: {:%a, %d %b %Y %T} GMT\r\n"
        "Content-Type: {}\r\nCache-Control: no-store\r\n{}{}{}{}\r\n",
        first.status, std::string(reason), fmt::gmtime(std::time(nullptr)), first.type, first.headers,
        first.is_last ? fmt::format("Content-Length: {}\r\n", first.bytes.size()) : "",
        is_chunked_ ? "Transfer-Encoding: chunked\r\n" : "", keeps_alive_ ? "" : "Connection: close\r\n");
  }

  void send(const http_output& piece) {
    phase_ = phase::replying;
    if (!std::exchange(has_begun_, true)) output_ = header_of(piece);
    if (!is_head_)
      output_ += is_chunked_ ? fmt::format("{:x}\r\n{}\r\n{}", piece.bytes.size(), piece.bytes,
                                           piece.is_last ? "0\r\n\r\n" : "")
                             : piece.bytes;
    if (piece.is_last) reply_.reset();
    expire_after(owner_.options.timeout);
    asio::async_write(socket_, asio::buffer(output_),
                      [self = shared_from_this()](error_code problem, std::size_t) {
                        if (self->phase_ != phase::closed) problem ? self->close() : self->go_on();
                      });
  }

  void go_on() {
    output_ = std::string();
    timer_.cancel();
    if (reply_) return pump();
    if (owner_.is_draining) return close();
    if (keeps_alive_) return await_request();
    // Closing with input unread would reset the connection, and the client might lose the reply.
    phase_ = phase::lingering;
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    expire_after(std::chrono::seconds(2));
  }

  void expire_after(std::chrono::milliseconds time) {
    timer_.expires_after(time);
    timer_.async_wait([self = shared_from_this()](error_code cancelled) {
      if (!cancelled) self->expire();
    });
  }

  void expire() {
    // It may have been cancelled or set again after it had run out.
    if (timer_.expiry() > asio::steady_timer::clock_type::now() ||
        (phase_ == phase::replying && output_.empty()))
      return;
    const bool is_stalled = phase_ == phase::body || (phase_ == phase::header && parser_->got_some());
    is_stalled ? refuse(408, "the request took too long to arrive") : close();
  }

  listener& owner_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  std::atomic<phase> phase_ = phase::header;  ///< A worker reads it.
  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  http_request request_;
  std::size_t upload_bytes_ = 0;
  std::shared_ptr<http_reply> reply_;
  std::string output_;  ///< What is being written.
  bool is_with_worker_ = false;
  bool has_begun_ = false;
  bool is_chunked_ = false;
  bool is_head_ = false;  ///< The reply is a header alone.
  bool keeps_alive_ = false;
};

void http_server::listener::accept() {
  if (is_draining) return;
  acceptor.async_accept([this](error_code problem, tcp::socket socket) {
    if (is_draining) return;
    if (!problem) {
      const auto added = std::make_shared<connection>(*this, std::move(socket));
      connections.insert(added);
      added->open();
      return accept();
    }
    // Most likely there are no descriptors left. New clients wait in the backlog until there are.
    timer.expires_after(std::chrono::milliseconds(50));
    timer.async_wait([this](error_code) { accept(); });
  });
}

void http_server::listener::stop() {
  const bool is_forced = std::exchange(is_draining, true);
  error_code ignored;
  acceptor.close(ignored);
  timer.expires_after(options.drain_time);
  timer.async_wait([this](error_code cancelled) {
    if (!cancelled) stop();
  });
  signals.async_wait([this](error_code cancelled, int) {
    if (!cancelled) stop();
  });
  for (const std::shared_ptr<connection>& one : std::set(connections)) {
    if (is_forced || one->is_idle()) one->close();
  }
  end_if_drained();
}

void http_server::listener::forget(const std::shared_ptr<connection>& closed) {
  connections.erase(closed);
  end_if_drained();
}

void http_server::listener::end_if_drained() {
  if (!is_draining || !connections.empty()) return;
  timer.cancel();
  signals.cancel();
}

http_server::http_server(http_service& service, const http_options& options)
    : listener_(std::make_unique<listener>(service, options)) {
  stagecraft::require_between("the port", options.port, 0, 65535);
  tcp::acceptor& acceptor = listener_->acceptor;
  try {
    const tcp::endpoint address(
        asio::ip::make_address(options.host == "localhost" ? "127.0.0.1" : options.host), options.port);
    acceptor = tcp::acceptor(listener_->io, address);
    listener_->port = acceptor.local_endpoint().port();
  } catch (const boost::system::system_error& problem) {
    stagecraft::fail("cannot listen on {} port {}: {}", options.host, options.port, problem.code().message());
  }
  if (options.handles_signals) {
    listener_->signals.add(SIGTERM);
    listener_->signals.add(SIGINT);
  }
  listener_->signals.async_wait([this](error_code cancelled, int) {
    if (!cancelled) listener_->stop();
  });
  listener_->accept();
}

http_server::~http_server() = default;

int http_server::port() const { return listener_->port; }

void http_server::run() { listener_->io.run(); }

void http_server::stop() {
  asio::post(listener_->io, [this] { listener_->stop(); });
}

}  // namespace cli
