#pragma once

#include "server/call.h"
#include "server/http.h"

namespace mantissa::server {

struct ServerOptions {
  std::string api_key{};     // if empty, requests must name a loopback host, and come from no web page
  int64_t max_queue = 1024;  // choices that are running or waiting
};

// Answers OpenAI's API until `http` has drained. The engine runs on the calling thread, and HTTP on another.
void serve(HttpServer& http, InferenceEngine& engine, const ServedModel& model, const ServerOptions& options,
           const std::function<void()>& on_ready);

}  // namespace mantissa::server
