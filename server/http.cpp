#include "server/http.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <set>
#include <sstream>

#include "core/check.h"
#include "core/text.h"

namespace mantissa::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using Failure = boost::system::error_code;
using Seconds = std::chrono::duration<double>;

tcp::endpoint endpoint_of(const std::string& host, int64_t port) {
  asio::io_context context;
  Failure failure;
  const auto found =
      tcp::resolver(context).resolve(host, std::to_string(port), tcp::resolver::numeric_service, failure);
  require(!failure && !host.empty(), "`host` '{}' has no address: {}", host, failure.message());
  return found.begin()->endpoint();
}

class Connection;

struct Shared {
  HttpHandler* handler = nullptr;
  Seconds timeout;
  bool is_draining = false;
  std::set<std::shared_ptr<Connection>> connections{};
  std::function<void()> on_close{};
};

// Takes one request at a time. Every wait has a deadline, except that for the handler's answer.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Shared& shared)
      : socket_(std::move(socket)), timer_(socket_.get_executor()), shared_(shared) {}

  void start() {
    Failure ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    shared_.connections.insert(shared_from_this());
    if (shared_.connections.size() <= kMostConnections) return read_head();
    refuse(503, fmt::format("the server has its limit of {} connections; try again later", kMostConnections));
  }

  void close_if_idle() {
    if (state_ == State::idle) close();
  }

  void close() {
    if (std::exchange(state_, State::closed) == State::closed) return;
    const auto self = shared_from_this();
    Failure ignored;
    socket_.close(ignored);
    timer_.cancel();
    if (on_leave_) std::exchange(on_leave_, {})();
    shared_.connections.erase(self);
    shared_.on_close();
  }

 private:
  enum class State : uint8_t { idle, reading, answering, answered, lingering, closed };

  class Way final : public Responder {
   public:
    explicit Way(Connection& connection)
        : connection_(connection.weak_from_this()), executor_(connection.socket_.get_executor()) {}

    void respond(HttpResponse response) override {
      on_connection(
          [response = std::move(response)](Connection& connection) { connection.respond(response); });
    }
    void stream(std::string events, bool is_last) override {
      on_connection([events = std::move(events), is_last](Connection& connection) {
        connection.stream(events, is_last);
      });
    }

   private:
    void on_connection(std::function<void(Connection&)> act) {
      asio::post(executor_, [weak = connection_, act = std::move(act)] {
        if (const auto connection = weak.lock(); connection && connection->state_ == State::answering)
          act(*connection);
      });
    }

    std::weak_ptr<Connection> connection_;
    tcp::socket::executor_type executor_;
  };

  // A completion handler that keeps the connection alive, and does nothing once it is closed.
  std::function<void(const Failure&, size_t)> then(void (Connection::*next)(const Failure&)) {
    return [self = shared_from_this(), next](const Failure& failure, size_t /*bytes*/) {
      if (self->state_ != State::closed) ((*self).*next)(failure);
    };
  }

  void expire_in(Seconds seconds) {
    timer_.expires_after(std::chrono::duration_cast<asio::steady_timer::duration>(seconds));
    timer_.async_wait([self = shared_from_this()](const Failure& failure) {
      if (failure || self->timer_.expiry() > asio::steady_timer::clock_type::now()) return;
      if (self->state_ != State::reading) return self->close();
      // The cancelled read answers.
      Failure ignored;
      self->socket_.cancel(ignored);
      self->expire_in(Seconds(1));
    });
  }
  void never_expire() { timer_.expires_at(asio::steady_timer::time_point::max()); }

  void read_head() {
    state_ = State::idle;
    is_streaming_ = keeps_alive_ = wants_only_head_ = false;
    parser_.emplace().header_limit(kMostHeaderBytes);
    parser_->body_limit(UINT64_MAX);  // Boost 1.74 forgets that it has found a declared length too large
    expire_in(shared_.timeout);
    if (buffer_.size() > 0) return on_first_bytes({});
    socket_.async_read_some(buffer_.prepare(kMostHeaderBytes),
                            [self = shared_from_this()](const Failure& failure, size_t bytes) {
                              self->buffer_.commit(bytes);
                              self->then (&Connection::on_first_bytes)(failure, bytes);
                            });
  }

  // The time for a request to arrive starts only now.
  void on_first_bytes(const Failure& failure) {
    if (failure) return close();
    state_ = State::reading;
    expire_in(shared_.timeout);
    http::async_read_header(socket_, buffer_, parser_.value(), then(&Connection::on_head));
  }

  HttpRequest request() {
    auto& message = parser_.value().get();
    const std::string target(message.target());
    return {std::string(message.method_string()),
            target.substr(0, target.find('?')),
            std::string(message[http::field::host]),
            std::string(message[http::field::origin]),
            std::string(message[http::field::authorization]),
            std::move(message.body())};
  }

  void on_head(const Failure& failure) {
    if (failure) return on_failure(failure);
    auto& parser = parser_.value();
    wants_only_head_ = parser.get().method() == http::verb::head;
    is_old_ = parser.get().version() < 11;
    if (const auto refused = shared_.handler->screen(request())) return respond(*refused);
    if (parser.content_length().value_or(0) > kMostBodyBytes) return on_failure(http::error::body_limit);
    parser.body_limit(kMostBodyBytes);
    if (!boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) return read_body({});
    static constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(socket_, asio::buffer(kContinue), then(&Connection::read_body));
  }

  void read_body(const Failure& failure) {
    if (failure) return close();
    http::async_read(socket_, buffer_, parser_.value(), then(&Connection::on_request));
  }

  void on_failure(const Failure& failure) {
    if (failure == asio::error::operation_aborted)
      return refuse(408, fmt::format("the request did not arrive within {} s", shared_.timeout.count()));
    if (failure == http::error::body_limit)
      return refuse(413, fmt::format("the body is over the limit of {}", describe_bytes(kMostBodyBytes)));
    if (failure == http::error::header_limit || failure == http::error::buffer_overflow)
      return refuse(431,
                    fmt::format("the headers are over the limit of {}", describe_bytes(kMostHeaderBytes)));
    const bool is_malformed = failure.category() == make_error_code(http::error::bad_version).category() &&
                              failure != http::error::end_of_stream &&
                              failure != http::error::partial_message;
    is_malformed ? refuse(400, "this is not valid HTTP: " + failure.message()) : close();
  }

  void on_request(const Failure& failure) {
    if (failure) return on_failure(failure);
    never_expire();
    state_ = State::answering;
    keeps_alive_ = parser_.value().keep_alive() && !is_old_;
    on_leave_ = shared_.handler->handle(request(), std::make_shared<Way>(*this));
    watch_for_leaving();
  }

  // The socket becomes readable when the client closes it, or sends its next request early.
  void watch_for_leaving() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](const Failure& waited) {
      if (waited || self->state_ != State::answering) return;
      char next = 0;
      Failure failure;
      self->socket_.receive(asio::buffer(&next, 1), tcp::socket::message_peek, failure);
      if (failure) failure == asio::error::would_block ? self->watch_for_leaving() : self->close();
    });
  }

  std::string head_of(int status, const char* content_type, std::optional<size_t> length) {
    keeps_alive_ &= !shared_.is_draining;
    http::response<http::empty_body> head(static_cast<http::status>(status), 11);
    head.set(http::field::content_type, content_type);
    head.set(http::field::cache_control, "no-store");
    if (status == 401) head.set(http::field::www_authenticate, "Bearer");
    head.keep_alive(keeps_alive_);
    length ? head.content_length(*length) : head.chunked(!is_old_);
    return (std::ostringstream() << head.base()).str();
  }

  void refuse(int status, const std::string& message) { respond(shared_.handler->refusal(status, message)); }

  void respond(const HttpResponse& response) {
    send(head_of(response.status, response.content_type, response.body.size()) +
             (wants_only_head_ ? "" : response.body),
         true);
  }

  void stream(const std::string& events, bool is_last) {
    const std::string head = std::exchange(is_streaming_, true) ? "" : head_of(200, "text/event-stream", {});
    send(
        head + (is_old_ ? events
                        : fmt::format("{:x}\r\n{}\r\n{}", events.size(), events, is_last ? "0\r\n\r\n" : "")),
        is_last);
  }

  void send(const std::string& bytes, bool is_last) {
    if (is_last) {
      state_ = State::answered;
      on_leave_ = {};
    }
    queued_ += bytes;
    if (writing_.empty()) on_written({});
  }

  void on_written(const Failure& failure) {
    if (failure) return close();
    writing_ = std::exchange(queued_, {});
    if (!writing_.empty()) {
      expire_in(shared_.timeout);
      return asio::async_write(socket_, asio::buffer(writing_), then(&Connection::on_written));
    }
    if (state_ == State::answering) return never_expire();
    Failure ignored;
    socket_.cancel(ignored);  // ends the watch
    if (keeps_alive_ && !shared_.is_draining) return read_head();
    // Closing with unread input would reset the connection, and the client could lose the answer.
    state_ = State::lingering;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    expire_in(Seconds(1));
    discard_input({});
  }

  void discard_input(const Failure& failure) {
    if (failure) return close();
    buffer_.clear();
    socket_.async_read_some(buffer_.prepare(kMostHeaderBytes), then(&Connection::discard_input));
  }

  tcp::socket socket_;
  asio::steady_timer timer_;
  Shared& shared_;
  boost::beast::flat_buffer buffer_{8 * kMostHeaderBytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  State state_ = State::idle;
  bool keeps_alive_ = false, is_streaming_ = false, wants_only_head_ = false;
  bool is_old_ = false;  // HTTP/1.0, which has no chunks
  std::function<void()> on_leave_;
  std::string writing_, queued_;
};

}  // namespace

bool is_loopback(const std::string& host) { return endpoint_of(host, 0).address().is_loopback(); }

class HttpServer::Listener {
 public:
  explicit Listener(const HttpOptions& options) : shared_{.timeout = options.timeout} {
    require(options.port >= 0 && options.port <= UINT16_MAX, "`port` must be from 0 to {}, not {}",
            UINT16_MAX, options.port);
    require(options.timeout > Seconds(0) && options.timeout <= std::chrono::hours(24),
            "`timeout` must be above 0 and at most a day, not {}", options.timeout.count());
    const tcp::endpoint endpoint = endpoint_of(options.host, options.port);
    try {
      acceptor_ = tcp::acceptor(context, endpoint);
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}; choose another `port` or `host`", options.host, options.port,
           error.code().message());
    }
    url = (std::ostringstream() << "http://" << acceptor_.local_endpoint()).str();
  }

  void run(HttpHandler& handler, const std::function<void()>& on_ready) {
    shared_.handler = &handler;
    shared_.on_close = [this] { stop_if_drained(); };
    asio::signal_set signals(context, SIGTERM, SIGINT);
    signals.async_wait([&](const Failure& failure, int /*signal*/) {
      if (failure) return;
      drain();
      signals.async_wait([this](const Failure& again, int /*signal*/) {
        if (again) return;
        for (const auto& connection : std::set(shared_.connections)) connection->close();
      });
    });
    accept();
    on_ready();
    context.run();
  }

  void drain() {
    shared_.is_draining = true;
    Failure ignored;
    acceptor_.close(ignored);
    for (const auto& connection : std::set(shared_.connections)) connection->close_if_idle();
    stop_if_drained();
  }

  asio::io_context context;
  std::string url;

 private:
  void accept() {
    acceptor_.async_accept([this](const Failure& failure, tcp::socket socket) {
      if (shared_.is_draining) return;
      if (!failure) {
        std::make_shared<Connection>(std::move(socket), shared_)->start();
        return accept();
      }
      // The process may be out of file descriptors for now.
      pause_.expires_after(std::chrono::milliseconds(100));
      pause_.async_wait([this](const Failure& /*unused*/) { accept(); });
    });
  }

  void stop_if_drained() {
    if (shared_.is_draining && shared_.connections.empty()) context.stop();
  }

  tcp::acceptor acceptor_{context};
  asio::steady_timer pause_{context};
  Shared shared_;
};

HttpServer::HttpServer(const HttpOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return listener_->url; }
void HttpServer::run(HttpHandler& handler, const std::function<void()>& on_ready) {
  listener_->run(handler, on_ready);
}
void HttpServer::drain() {
  asio::post(listener_->context, [this] { listener_->drain(); });
}

}  // namespace mantissa::server
