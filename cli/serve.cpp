#include <cstdlib>

#include "cli/inference_flags.h"
#include "cli/train_config.h"
#include "core/check.h"
#include "server/server.h"
#include "workflows/data_settings.h"

namespace mantissa::cli {
namespace {

struct Arguments {
  InferenceFlags inference;
  server::HttpOptions http;
  server::ServerOptions server;
  std::optional<int64_t> port, max_queue;
  std::optional<double> timeout;
};

server::ServedModel served(const InferenceSetup& setup, const std::string& name, Status& status) {
  server::ServedModel model{
      .name = name,
      .tokenizer = setup.tokenizer(),
      .prompt_tokens = [&setup](const std::string& text) { return setup.prompt_tokens(text); },
      .end_tokens = setup.end_tokens(),
      .no_text = setup.lack_of_text(),
      .no_chat = setup.lack_of_text(),
      .context = setup.folder().config().context};
  if (!model.no_text.empty()) {
    status.note("the model has no tokenizer, so it takes only token ids");
    return model;
  }
  try {
    const TextFormat text = text_format_of(&setup.folder());
    if (text.chat_templates.empty()) status.note(kPlainTemplateNote);
    model.chat_template.emplace(text);
  } catch (const Error& error) {
    model.no_chat = error.what();
    status.note("chats will be refused: " + model.no_chat);
  }
  return model;
}

void serve(Arguments arguments, const World& world) {
  require(world.size() == 1, "serve runs on one rank; start one server for each GPU, without mpirun");
  server::HttpOptions& http = arguments.http;
  server::ServerOptions& options = arguments.server;
  http.port = arguments.port.value_or(http.port);
  http.timeout = std::chrono::duration<double>(arguments.timeout.value_or(http.timeout.count()));
  options.max_queue = arguments.max_queue.value_or(options.max_queue);
  require(options.max_queue >= 1, "--max-queue must be at least 1, not {}", options.max_queue);
  if (const char* key = std::getenv("MANTISSA_API_KEY"); key != nullptr && options.api_key.empty())
    options.api_key = key;
  require(!options.api_key.empty() || server::is_loopback(http.host),
          "other machines can reach --host {}, so it needs --api-key, or MANTISSA_API_KEY in the environment",
          http.host);
  const Device device = choose_hardware(world, arguments.inference.config);
  Status status(world);
  InferenceSetup setup(arguments.inference, device, status);
  server::HttpServer listener(http);
  server::ServedModel model = served(setup, arguments.inference.model, status);
  InferenceEngine& engine = setup.start(setup.options().max_running * model.context);
  model.cache_tokens = setup.options().cache_tokens;
  // The first pass loads libraries and allocates the pool, so any failure of those comes before the first
  // client.
  engine.submit({.prompt = {0}, .tokens = 1});
  engine.run();
  status.say_hardware(device, arguments.inference.config.device());
  status.say("KV cache   " + setup.describe_cache());
  server::serve(listener, engine, model, options,
                [&] { status.say(fmt::format("serving    {}/v1", listener.url())); });
}

}  // namespace

Command serve_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::vector flags{
      flag("--host", "ADDRESS", "to listen on; any but a loopback address needs a key (default: 127.0.0.1)",
           arguments->http.host),
      flag("--port", "N", "0 takes any free one (default: 8000)", arguments->port),
      flag("--api-key", "KEY", "that clients must send (default: MANTISSA_API_KEY from the environment)",
           arguments->server.api_key),
      flag("--max-queue", "N", "most requests that run or wait; more get status 429 (default: 1024)",
           arguments->max_queue),
      flag("--timeout", "SECONDS",
           "for an idle connection, a request to arrive, or a client to read (default: 60)",
           arguments->timeout)};
  arguments->inference.add_to(flags);
  return {"serve", "Answer OpenAI's API with a model", "mantissa serve --model run/model --port 8000",
          std::move(flags), [arguments](const World& world) { serve(*arguments, world); }};
}

}  // namespace mantissa::cli
