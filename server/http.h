#pragma once

// A small HTTP/1.1 server on one thread. Only http.cpp includes Boost.Beast, which is slow to compile.

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/non_copyable.h"

namespace mantissa::server {

constexpr size_t kMostHeaderBytes = size_t{16} << 10, kMostBodyBytes = size_t{8} << 20,
                 kMostConnections = 512;

struct HttpRequest {
  std::string method, path, host, origin, authorization, body;
};

struct HttpResponse {
  int status = 200;
  std::string body{};
  const char* content_type = "application/json";
};

// The way back to one request's client. Any thread may use it, and it does nothing once the client has gone.
class Responder {
 public:
  virtual ~Responder() = default;

  // Sends a whole response, or else a stream of server-sent events.
  virtual void respond(HttpResponse response) = 0;
  virtual void stream(std::string events, bool is_last) = 0;
};

// Its functions run on the server's thread.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // May refuse a request before its body is read.
  virtual std::optional<HttpResponse> screen(const HttpRequest& head) = 0;
  // Returns what to call if the client leaves before the response is complete. It may be empty.
  virtual std::function<void()> handle(const HttpRequest& request,
                                       const std::shared_ptr<Responder>& responder) = 0;
  virtual HttpResponse refusal(int status, const std::string& message) = 0;
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int64_t port = 8000;  // 0 takes any free one
  // For a connection to be idle, for a request to arrive whole, and for a client to take one write.
  std::chrono::duration<double> timeout = std::chrono::seconds(60);
};

// Throws if the host has no address.
bool is_loopback(const std::string& host);

class HttpServer : NonCopyable {
 public:
  // Takes the address at once, and throws if it cannot.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();

  std::string url() const;
  // Serves until SIGTERM or SIGINT, and then until the requests in progress are answered, or the signal comes
  // again. `on_ready` is called once those signals are caught.
  void run(HttpHandler& handler, const std::function<void()>& on_ready);
  // Acts like the first signal. Any thread may call it.
  void drain();

 private:
  class Listener;

  std::unique_ptr<Listener> listener_;
};

}  // namespace mantissa::server
