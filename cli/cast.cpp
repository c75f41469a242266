#include <cmath>
#include <cstdlib>

#include <algorithm>
#include <map>
#include "cli/caster.h"
#include "cli/command.h"
#include "cli/outputs.h"
#include "cli/status.h"
#include "core/check.h"
#include "core/json.h"
#include "core/safetensors.h"
#include "kernels/elementwise.h"
#include "kernels/quantize.h"
#include "kernels/rounding_error.h"

namespace mantissa::cli {
namespace {

struct Arguments : CastSettings {
  std::vector<std::string> numbers;
  std::string in, out;
  bool json = false;
};

// Parses directly to the nearest FP32. Hexadecimal, "inf" and "nan" are accepted too.
float parse_float(const std::string& text) {
  char* end = nullptr;
  const float number = std::strtof(text.c_str(), &end);
  require(end != text.c_str() && *end == '\0', "'{}' is not a number", text);
  return number;
}

void cast_numbers(const Arguments& arguments, const Caster& cast) {
  std::vector<float> numbers(arguments.numbers.size());
  std::ranges::transform(arguments.numbers, numbers.begin(), parse_float);
  const Tensor rounded = kernels::dequantize(cast(Tensor::from_floats({std::ssize(numbers)}, numbers), ""));
  if (cast.has_scales() && !std::ranges::all_of(numbers, is_finite)) {
    fmt::print(stderr, "note: a non-finite value spoils the scale that it shares with its neighbours\n");
  }
  if (arguments.json)
    return fmt::print("{}\n",
                      to_text({{"format", lower_case(arguments.format)}, {"values", rounded.to_floats()}}));
  // Print the values as doubles, so that a reader gets them exactly whether it parses floats or doubles.
  for (const double value : rounded.floats()) fmt::print("{}\n", std::isnan(value) ? NAN : value);
}

void print_errors(const std::map<std::string, RoundingError>& errors, bool as_json) {
  if (as_json) {
    Json tensors = Json::array();
    for (const auto& [name, error] : errors) {
      tensors.push_back({{"name", name},
                         {"elements", error.elements},
                         {"sqnr_db", error.sqnr_db()},
                         {"underflow", error.share(error.underflowed)},
                         {"clipping", error.share(error.clipped)},
                         {"non_finite", error.non_finite}});
    }
    return fmt::print("{}\n", to_text({{"tensors", tensors}}));
  }
  fmt::print("{:>9}{:>11}{:>11}  {}\n", "SQNR dB", "underflow", "clipping", "tensor");
  for (const auto& [name, error] : errors) {
    const std::string quoted = to_text(name);  // escapes control characters, which a terminal would obey
    fmt::print("{:>9.2f}{:>10.3f}%{:>10.3f}%  {}{}\n", error.sqnr_db(), 100 * error.share(error.underflowed),
               100 * error.share(error.clipped), quoted.substr(1, quoted.size() - 2),
               error.non_finite > 0 ? fmt::format(" ({} non-finite inputs)", error.non_finite) : "");
  }
}

// Tensors of integers pass through unchanged.
void cast_file(const Arguments& arguments, const Caster& cast) {
  const SafetensorsReader reader(arguments.in);
  std::error_code absent;
  require(!std::filesystem::equivalent(arguments.in, arguments.out, absent),
          "--out {} is the input, whose exact values would be lost; name another file", arguments.out);
  const OutputFile claim(arguments.out, {});
  std::vector<StoredTensor> results = reader.tensors();
  for (StoredTensor& tensor : results) {
    require(tensor.floating_dtype() || !tensor.type.starts_with('F'),
            "{}: the tensor {} is {}; save it as F32, BF16 or F16", arguments.in, tensor.name, tensor.type);
    if (tensor.floating_dtype()) tensor.type = stored_type_of(DType::fp32);
  }
  std::map<std::string, RoundingError> errors;
  write_safetensors(arguments.out, results, reader.metadata(), [&](size_t index, int64_t) {
    const StoredTensor& stored = reader.tensors()[index];
    if (!stored.floating_dtype()) return reader.read(stored);
    const Tensor original = kernels::converted(reader.read(stored), DType::fp32);
    const QuantizedTensor rounded = cast(original, stored.name);
    Tensor decoded = kernels::dequantize(rounded);
    errors[stored.name] = kernels::measure_rounding(original, rounded);
    return decoded;
  });
  print_errors(errors, arguments.json);
}

void run_cast(const Arguments& arguments, const World& world) {
  const Caster cast(arguments);
  Status status(world);
  status.notes(cast.notes());
  const bool numbers = !arguments.numbers.empty();
  require(arguments.in.empty() == numbers && arguments.out.empty() == numbers,
          "give either numbers, or both --in and --out");
  numbers ? cast_numbers(arguments, cast) : cast_file(arguments, cast);
}

}  // namespace

Command cast_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {
      "cast",
      "Round numbers or a safetensors file to a format, and back to FP32",
      "mantissa cast --format mxfp4 0.3 -1.7 5.2",
      {flag("numbers", "NUMBER...", "one row, cut into the format's blocks", arguments->numbers),
       flag("--format", "NAME", "one that `mantissa formats` lists, or any such as e3m0 or int3",
            arguments->format),
       flag("--scale-rule", "RULE",
            "floor, as the OCP has it; ceil, which never clips; or nearest (default: floor)",
            arguments->scale_rule),
       flag("--group-size", "N", "values that share a scale in int8, int4 and nf4", arguments->group_size),
       flag("--rounding", "MODE", "nearest, with ties to even, or stochastic (default: nearest)",
            arguments->rounding),
       flag("--seed", "N", "of stochastic rounding (default: 1)", arguments->seed),
       flag("--in", "FILE", "a safetensors file, rounded in blocks along each tensor's last axis",
            arguments->in),
       flag("--out", "FILE", "receives the rounded tensors in FP32", arguments->out),
       flag("--json", "print JSON", arguments->json)},
      [arguments](const World& world) {
        if (world.is_first()) run_cast(*arguments, world);
      }};
}

}  // namespace mantissa::cli
