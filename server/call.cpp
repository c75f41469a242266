#include "server/call.h"

#include <algorithm>
#include <random>

#include "core/check.h"
#include "data/records/record.h"

namespace mantissa::server {
namespace {

// Each field is removed as it is read. Null means absent.
class Fields {
 public:
  explicit Fields(Json object) : rest_(std::move(object)) {}

  Json take(const char* name) {
    Json value = rest_.contains(name) ? std::move(rest_[name]) : Json();
    rest_.erase(name);
    return value;
  }

  std::optional<int64_t> whole(const char* name, int64_t least, int64_t most) {
    const Json value = take(name);
    if (value.is_null()) return {};
    const bool is_whole =
        value.is_number_integer() && (!value.is_number_unsigned() || value.get<uint64_t>() <= INT64_MAX);
    if (!is_whole || value.get<int64_t>() < least || value.get<int64_t>() > most)
      refuse(name,
             most == INT64_MAX ? fmt::format("a whole number from {} on", least)
                               : fmt::format("a whole number from {} to {}", least, most),
             value);
    return value.get<int64_t>();
  }

  double number(const char* name, double absent, const char* wanted, bool (*fits)(double)) {
    const Json value = take(name);
    if (value.is_null()) return absent;
    if (!value.is_number() || !fits(value.get<double>())) refuse(name, wanted, value);
    return value;
  }

  bool flag(const char* name) {
    const Json value = take(name);
    if (!value.is_null() && !value.is_boolean()) refuse(name, "true or false", value);
    return value == true;
  }

  // For a feature that is not implemented, and the values that turn it off.
  void unused(const char* name, std::initializer_list<Json> off = {}) {
    const Json value = take(name);
    if (!value.empty() && std::ranges::find(off, value) == off.end())
      throw BadRequest(fmt::format("{} is not implemented; leave it out", name), name);
  }

  void require_none_left() const {
    for (const auto& [name, value] : rest_.items()) {
      if (!value.is_null())
        throw BadRequest(fmt::format("the field {:.80} is unknown; leave it out", to_text(name)),
                         name.substr(0, 80));
    }
  }

  [[noreturn]] static void refuse(const char* name, std::string_view wanted, const Json& value) {
    throw BadRequest(fmt::format("{} must be {}, not {:.80}", name, wanted, to_text(value)), name);
  }

 private:
  Json rest_;
};

Call::Prompt prompt_of(const Json& value, const ServedModel& model) {
  if (value.is_string()) {
    if (!model.no_text.empty()) throw BadRequest(model.no_text, "prompt");
    return {value, model.prompt_tokens(value)};
  }
  const auto is_id = [](const Json& id) {
    return id.is_number_unsigned() && id.get<uint64_t>() <= INT32_MAX;
  };
  if (!value.is_array() || value.empty() || !std::ranges::all_of(value, is_id))
    Fields::refuse("prompt", "a text, a list of token ids, or a list of either", value);
  const auto tokens = value.get<std::vector<int32_t>>();
  return {model.tokenizer.decode(tokens), tokens};
}

// lm-evaluation-harness passes on some tasks' max_new_tokens.
std::optional<int64_t> token_limit(Fields& fields) {
  std::optional<int64_t> limit;
  for (const char* name : {"max_tokens", "max_new_tokens", "max_completion_tokens"}) {
    if (const auto own = fields.whole(name, 0, INT64_MAX)) limit = own;
  }
  return limit;
}

// A reply holds them all in memory until it is sent.
void require_few_logprobs(const Call& call, int64_t context) {
  int64_t tokens = 0;
  for (const Call::Prompt& prompt : call.prompts)
    tokens += std::min(call.usual.tokens, context) + (call.echo ? std::ssize(prompt.tokens) : 0);
  if (call.usual.logprobs && tokens * call.n * (*call.usual.logprobs + 1) > kMostReplyLogprobs)
    throw BadRequest(
        fmt::format("the reply may have more than {} log-probabilities; ask for fewer tokens or choices",
                    kMostReplyLogprobs),
        "logprobs");
}

void read_completion(Fields& fields, const ServedModel& model, Call& call) {
  if (!fields.take("messages").is_null())
    throw BadRequest("this route takes a prompt; send messages to /v1/chat/completions", "messages");
  const Json prompt = fields.take("prompt");
  const bool has_several = prompt.is_array() && !prompt.empty() && !prompt[0].is_number();
  if (has_several && std::ssize(prompt) * call.n > kMostChoices)
    throw BadRequest(fmt::format("a request may have {} choices over all its prompts", kMostChoices),
                     "prompt");
  for (const Json& each : has_several ? prompt : Json::array({prompt}))
    call.prompts.push_back(prompt_of(each, model));
  call.usual.tokens = token_limit(fields).value_or(16);
  call.usual.logprobs = fields.whole("logprobs", 0, InferenceEngine::kMostLogprobs);
  call.usual.end_tokens = model.end_tokens;
  call.echo = fields.flag("echo");
  fields.unused("suffix", {""});
  fields.unused("best_of", {call.n});
}

// Most templates print any role as it is, so a misspelt one would quietly spoil the prompt.
Chat with_known_roles(Chat chat, const ChatTemplate& chat_template) {
  constexpr std::array kRoles{"system", "user", "assistant", "tool"};
  for (jinja::Value& message : chat.messages) {
    const std::string role = message.find("role").string();
    if (std::ranges::count(kRoles, role) > 0 || chat_template.names_role(role)) continue;
    require(role == "developer", "the role {:.80} is unknown to this model", to_text(role));
    jinja::Entries entries = message.entries();
    jinja::set_entry(entries, "role", "system");
    message = std::move(entries);
  }
  return chat;
}

// `body` is read again, because a template may depend on the order of a message's keys.
void read_chat(Fields& fields, const std::string& body, const ServedModel& model, Call& call) {
  if (const Json messages = fields.take("messages"); !messages.is_array() || messages.empty())
    Fields::refuse("messages", "a list with at least one message", messages);
  if (!model.chat_template) throw BadRequest(model.no_chat, "messages");
  for (const char* name : {"tools", "functions", "audio", "prediction"}) fields.unused(name);
  for (const char* name : {"tool_choice", "function_call"}) fields.unused(name, {"none", "auto"});
  fields.unused("response_format", {{{"type", "text"}}});
  fields.unused("reasoning_effort", {"none"});
  fields.unused("modalities", {Json::array({"text"})});
  try {
    const Content content =
        content_of(jinja::Entries{{"messages", jinja::from_json(body).find("messages")}}, "");
    const Chat chat = with_known_roles(std::get<Chat>(content), *model.chat_template);
    call.prompts.push_back({"", model.tokenizer.encode(model.chat_template->prompt(chat))});
  } catch (const Error& error) {
    throw BadRequest(error.what(), "messages");
  }
  const std::optional<int64_t> limit = token_limit(fields);
  call.has_token_limit = limit.has_value();
  call.usual.tokens = limit.value_or(model.context);
  const auto likeliest = fields.whole("top_logprobs", 0, InferenceEngine::kMostLogprobs);
  if (fields.flag("logprobs")) call.usual.logprobs = likeliest.value_or(0);
  if (likeliest > 0 && !call.usual.logprobs)
    throw BadRequest("top_logprobs needs logprobs to be true", "top_logprobs");
  call.usual.end_tokens = model.chat_template->end_tokens();
}

std::vector<std::string> stops_in(const Json& value) {
  if (value.is_null()) return {};
  const Json all = value.is_array() ? value : Json::array({value});
  const auto fits = [](const Json& stop) {
    return stop.is_string() && std::ssize(stop.get_ref<const std::string&>()) <= kMostStopBytes;
  };
  if (std::ssize(all) > kMostStops || !std::ranges::all_of(all, fits))
    Fields::refuse(
        "stop", fmt::format("a text or up to {} texts, each of at most {} bytes", kMostStops, kMostStopBytes),
        value);
  auto stops = all.get<std::vector<std::string>>();
  std::erase(stops, "");
  return stops;
}

Sampling sampling_in(Fields& fields) {
  const Json seed = fields.take("seed");
  if (!seed.is_null() && !seed.is_number_integer()) Fields::refuse("seed", "a whole number", seed);
  std::random_device entropy;
  return {
      fields.number("temperature", 1, "0 or more", [](double x) { return x >= 0; }),
      std::max<int64_t>(fields.whole("top_k", -1, INT64_MAX).value_or(0), 0),
      std::max(fields.number("top_p", 1, "from 0 to 1", [](double x) { return x >= 0 && x <= 1; }), 1e-30),
      seed.is_null() ? std::uniform_int_distribution<uint64_t>()(entropy) : seed.get<uint64_t>()};
}

}  // namespace

Json error_object(int status, const std::string& message, const std::string& param) {
  const char* type =
      status >= 500 ? "server_error" : (status == 429 ? "rate_limit_error" : "invalid_request_error");
  return {{"error",
           {{"message", message},
            {"type", type},
            {"param", param.empty() ? Json() : Json(param)},
            {"code", status == 401 ? Json("invalid_api_key") : Json()}}}};
}

Call read_call(const std::string& body, bool is_chat, const ServedModel& model) {
  Fields fields(parse_json_object(body, "the body"));
  Call call{.is_chat = is_chat, .n = fields.whole("n", 1, kMostChoices).value_or(1)};
  is_chat ? read_chat(fields, body, model, call) : read_completion(fields, model, call);
  require_few_logprobs(call, model.context);
  call.usual.sampling = sampling_in(fields);
  if (fields.flag("ignore_eos")) call.usual.end_tokens.clear();
  call.stops = stops_in(fields.take("stop"));
  call.stream = fields.flag("stream");
  const Json options = fields.take("stream_options");
  if (!options.is_null() && !options.is_object()) Fields::refuse("stream_options", "an object", options);
  call.include_usage = options.is_object() && Fields(options).flag("include_usage");
  for (const char* name : {"presence_penalty", "frequency_penalty", "min_p"}) fields.unused(name, {0});
  for (const char* name : {"repetition_penalty", "num_beams"}) fields.unused(name, {1});
  fields.unused("logit_bias");
  for (const char* harmless :
       {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention",
        "prompt_cache_options", "safety_identifier", "parallel_tool_calls"})
    fields.take(harmless);
  fields.require_none_left();
  return call;
}

}  // namespace mantissa::server
