#include "autograd/quantized_linear.h"

#include <algorithm>

#include "autograd/forward_context.h"
#include "autograd/node.h"
#include "autograd/parameter_storage.h"
#include "autograd/rotation.h"
#include "kernels/backend.h"
#include "kernels/layout.h"
#include "kernels/reduce.h"
#include "precision/fixed_grid.h"
#include "precision/row_scaling.h"

namespace mantissa {
namespace {

Tensor padded_with_zeros(const Tensor& x, int axis, int64_t multiple) {
  const Tensor matrix = x.matrix();
  const int64_t length = matrix.shape()[axis];
  if (length % multiple == 0) return x;
  Tensor padded = Tensor::zeros(matrix.shape().with(axis, round_up(length, multiple)), x.dtype(), x.device());
  kernels::copy_along(axis, length, matrix, 0, padded, 0);
  return padded;
}

// A packed weight is multiplied as it is stored, so the gradient that meets it cannot be rotated either.
GemmSpec without_rotation(GemmSpec gemm) {
  gemm.rotation = {};
  if (gemm.left.format.scale_rule == ScaleRule::ms_eden) {
    gemm.left.format.scale_rule = ScaleRule::floor;
    gemm.left.rounding = Rounding::stochastic;
  }
  return gemm;
}

}  // namespace

QuantizedLinear::QuantizedLinear(Parameter& weight, const Recipe& recipe, DType compute,
                                 const ScaleTable* table, std::vector<ScaleTable::Entry>* delayed)
    : weight_(weight),
      compute_(compute),
      straight_through_(recipe.straight_through),
      fast_accumulation_{recipe.forward.fast_accumulation, recipe.input_gradient.fast_accumulation,
                         recipe.weight_gradient.fast_accumulation},
      table_(table) {
  const auto operand_at = [&](int index, int use) {
    const GemmSpec gemm =
        weight.is_packed() ? without_rotation(recipe.gemms()[index / 2]) : recipe.gemms()[index / 2];
    OperandSpec spec = index % 2 == 0 ? gemm.left : gemm.right;
    // A tensor's second GEMM sums over its rows, so the blocks are transposed. Under QAT the input and weight
    // keep their forward blocks.
    if (use == 2 && (!straight_through_ || kOperandNames[index] == "gradient"))
      spec.format = spec.format.transposed();
    return Operand{spec, fmt::format("{}/{}/{}", weight.name(), kOperandNames[index], use), gemm.rotation,
                   index, gemm.has_eden()};
  };
  const auto bind = [&](int first, int second) {
    Uses uses{operand_at(first, 1), operand_at(second, 2)};
    uses.second_from_first =
        recipe.backward_from_rounded && kOperandNames[first] != "gradient" && !uses.alike();
    for (Operand* operand : {&uses.first, &uses.second}) {
      if (delayed != nullptr && operand->spec.format.tensor_scale == TensorScale::delayed) {
        operand->scale_entry = std::ssize(*delayed);
        delayed->push_back({operand->name, operand->spec.format, kOperandNames[first] == "gradient"});
      }
      if (uses.alike()) break;
    }
    return uses;
  };
  input_ = bind(0, 5);
  weights_ = bind(1, 3);
  gradient_ = bind(2, 4);
}

kernels::ColumnwiseOperand QuantizedLinear::forward(const Incoming& x, const Parameter* bias,
                                                    const Tensor& out, bool saves, const Tensor& gelu) {
  const Communicator* others = ranks_along(Split::Along::inputs);
  const Tensor bias_values = bias != nullptr ? bias->value() : Tensor();
  const bool adds_bias = bias != nullptr && (others == nullptr || others->rank() == 0);
  const bool invariant = current_context().precision.batch_invariant;
  kernels::Orientations input;
  if (const auto packed = ParameterStorage::of(weight_).packed()) {
    packed->multiply(x.source.value(), adds_bias ? bias_values : Tensor(),
                     table_ != nullptr ? table_->non_finite() : Tensor(), out, invariant);
  } else {
    input = rounds_rows_apart(out.shape())
                ? kernels::Orientations{rows_apart(x.source.value())}
                : quantize(x, input_, {.first = true, .second = saves && !weight_.is_frozen()});
    const QuantizedTensor weight = weights(out.columns(), {.first = true, .second = false}).rowwise;
    const kernels::GemmOptions options{.transpose_b = true,
                                       .bias = adds_bias ? bias_values : Tensor(),
                                       .rounded_bias = adds_bias ? rounded_bias(*bias, out) : Tensor(),
                                       .fast_accumulation = fast_accumulation_[0],
                                       .batch_invariant = invariant};
    gelu.defined() ? kernels::gemm(operand_of(input.rowwise), operand_of(weight), gelu, options, {out})
                   : kernels::gemm(operand_of(input.rowwise), operand_of(weight), out, options);
  }
  if (others != nullptr && !leaves_sums()) others->all_reduce_sum(out);
  return std::move(input.columnwise);
}

void QuantizedLinear::backward(const Incoming& gradient, const kernels::ColumnwiseOperand& saved_input,
                               const Tensor& input_gradient, const Tensor& weight_gradient,
                               const kernels::GeluEpilogue* slope) {
  if (LinearObserver* observer = current_context().hooks.observer)
    observer->before_backward(weight_, saved_input, gradient.source.x);
  const auto [rowwise, columnwise] =
      quantize(gradient, gradient_, {.first = input_gradient.defined(), .second = !weight_.is_frozen()});
  Pending beside_the_last_gemm;
  if (input_gradient.defined()) {
    const int64_t outputs = gradient.rounded ? rowwise.columns : gradient.source.shape()[-1];
    const kernels::ColumnwiseOperand weight = weights(outputs, {.first = false, .second = true}).columnwise;
    const kernels::GemmOptions options{.transpose_b = weight.transposed,
                                       .fast_accumulation = fast_accumulation_[1]};
    slope != nullptr ? kernels::gemm(rowwise, operand_of(weight.matrix), input_gradient, options, *slope)
                     : kernels::gemm(rowwise, operand_of(weight.matrix), input_gradient, options);
    if (const Communicator* others = ranks_along(Split::Along::outputs); others != nullptr && !leaves_sums())
      beside_the_last_gemm = others->all_reduce_sum(input_gradient);
  }
  if (weight_.is_frozen()) return;
  const int64_t outputs = columnwise.transposed ? columnwise.matrix.rows : columnwise.matrix.columns;
  const auto [sum, adds] =
      weight_gradient.defined()
          ? GradientTarget{weight_gradient}
          : ParameterStorage::of(weight_).gradient_for_product(weight_.local_shape().with(0, outputs));
  const kernels::GemmOptions options{.transpose_a = !columnwise.transposed,
                                     .transpose_b = saved_input.transposed,
                                     .accumulate = adds,
                                     .fast_accumulation = fast_accumulation_[2]};
  const QuantizedTensor input = operand_of(saved_input.matrix);
  gradient.column_sums.defined()
      ? kernels::gemm_and_sum(columnwise.matrix, input, sum, options, gradient.column_sums)
      : kernels::gemm(columnwise.matrix, input, sum, options);
}

kernels::ColumnwiseOperand QuantizedLinear::saved_for(const Tensor& x) const {
  return quantize(x, input_, {.first = false, .second = true}).columnwise;
}

bool QuantizedLinear::sums_columns(DType dtype) const {
  return !weight_.is_frozen() && gradient_.second.rotation.size == 1 &&
         gradient_.second.spec == OperandSpec{{.element = element_of(dtype)}};
}

std::optional<kernels::OperandRequest> QuantizedLinear::input_request(const Shape& shape, bool saves) const {
  const bool is_gathered_first = ranks_along(Split::Along::outputs) != nullptr && leaves_sums();
  if (weight_.is_packed() || is_gathered_first || rounds_rows_apart(shape)) return {};
  return request(shape, input_, {.first = true, .second = saves && !weight_.is_frozen()});
}

std::optional<kernels::OperandRequest> QuantizedLinear::gradient_request(const Shape& shape,
                                                                         bool for_input) const {
  return request(shape, gradient_, {.first = for_input, .second = !weight_.is_frozen()});
}

int64_t QuantizedLinear::padded_outputs() const {
  return weight_.local_shape()[0] + ParameterStorage::of(weight_).spare_rows();
}

void QuantizedLinear::forget_weights() {
  quantized_weights_ = {};
  rounded_bias_ = {};
}

std::optional<kernels::QuantizeRequest> QuantizedLinear::request_for_slices() const {
  const OperandSpec& spec = weights_.first.spec;
  const int64_t entry = weights_.first.scale_entry;
  const bool unpadded = std::ranges::all_of(
      weight_.local_shape(), [](int64_t size) { return size % QuantizedTensor::kRowPadding == 0; });
  // All tensor-parallel ranks must decide alike, or their shard groups would run collectives in different
  // orders. So an unevenly split weight does not qualify.
  const Communicator* others = ParameterStorage::of(weight_).split_over();
  const bool even = others == nullptr || std::ranges::all_of(weight_.split()->sections, [&](int64_t size) {
                      return size % others->size() == 0;
                    });
  // A head may be padded, or tied to the embedding, so it is all-gathered in 16 bits.
  if (weight_.is_head() || !even || !weights_.alike() || entry < 0 || !table_->multiplier(entry).defined() ||
      !unpadded || spec.rounding != Rounding::nearest_even || spec.format.element.bits != 8 ||
      spec.format.block_scale != BlockScale::none) {
    return {};
  }
  return kernels::QuantizeRequest{spec.format,
                                  {.non_finite = table_->non_finite(),
                                   .multiplier = table_->multiplier(entry),
                                   .observed_amax = table_->observed(entry)}};
}

const Communicator* QuantizedLinear::ranks_along(Split::Along side) const {
  return weight_.split() && weight_.split()->along == side ? ParameterStorage::of(weight_).split_over()
                                                           : nullptr;
}

// Sequence parallelism scatters the sums, and a layer of experts sums once for all of them.
bool QuantizedLinear::leaves_sums() const {
  return weight_.is_in_expert() || ParameterStorage::of(weight_).pass_ranks().sequence != nullptr;
}

kernels::QuantizeRequest QuantizedLinear::request_for(const Operand& operand, const Shape& shape,
                                                      bool batched) const {
  const ForwardContext& context = current_context();
  kernels::QuantizeOptions options{.rounding = operand.spec.rounding};
  if (options.rounding == Rounding::stochastic || operand.spec.format.scale_rule == ScaleRule::ms_eden) {
    options.noise = context.random.noise_for(shape, noise_name(operand));
    if (!batched) options.noise.first = 0;
  }
  if (table_ != nullptr) options.non_finite = table_->non_finite();
  if (operand.scale_entry >= 0) {
    if (!context.precision.use_current_scales) options.multiplier = table_->multiplier(operand.scale_entry);
    if (context.precision.records_amax) options.observed_amax = table_->observed(operand.scale_entry);
  }
  return {operand.spec.format, std::move(options)};
}

kernels::Hadamard QuantizedLinear::rotation_of(const Operand& operand) const {
  return matrix_of(operand.rotation, current_context().random,
                   fmt::format("{}/{}", weight_.name(), kGemmNames[operand.index / 2]));
}

kernels::ColumnwiseOperand QuantizedLinear::quantize_along(int axis, Tensor x, const Operand& operand,
                                                           const kernels::QuantizeRequest& request,
                                                           bool batched) const {
  if (operand.pads) x = padded_with_zeros(x, axis, operand.rotation.size);
  LinearObserver* observer = current_context().hooks.observer;
  kernels::QuantizeRequest cast = request;
  if (observer == nullptr && !operand.spec.quantizer && kernels::fuses_rotation(cast.spec, x.device())) {
    cast.options.rotation = rotation_of(operand);
    cast.options.rotation_axis = axis;
  } else if (operand.rotation.size > 1) {
    x = kernels::hadamard(x, axis, rotation_of(operand));
  }
  const kernels::Activated values{through_quantizer(x, operand, axis, batched)};
  kernels::ColumnwiseOperand out =
      axis == 0 ? kernels::quantize_both(values, nullptr, &cast).columnwise
                : kernels::ColumnwiseOperand{kernels::quantize_both(values, &cast, nullptr).rowwise};
  if (observer != nullptr) observer->rounded(weight_, operand.index, x, out.matrix, out.transposed);
  return out;
}

bool QuantizedLinear::rounds_rows_apart(const Shape& shape) const {
  return current_context().precision.batch_invariant && couples_rows(request_for(input_.first, shape, false));
}

QuantizedTensor QuantizedLinear::rows_apart(Tensor x) const {
  const Operand& operand = input_.first;
  if (operand.pads) x = padded_with_zeros(x, 1, operand.rotation.size);
  if (operand.rotation.size > 1) x = kernels::hadamard(x, 1, rotation_of(operand));
  return for_tensor_cores(
      quantize_rows_apart(through_quantizer(x, operand, 1, false), request_for(operand, x.shape(), false)),
      compute_);
}

Tensor QuantizedLinear::through_quantizer(const Tensor& x, const Operand& operand, int axis,
                                          bool batched) const {
  const Quantizer* quantizer = operand.spec.quantizer.get();
  if (quantizer == nullptr) return x;
  const RandomState& state = current_context().random;
  const std::string name = noise_name(operand);
  const RandomNumbers random =
      RandomNumbers(state.seed, name, state.step).from(batched ? state.noise_for(x.shape(), name).first : 0);
  // A copy, so that a quantiser which writes to its input cannot reach the master weights.
  const Tensor matrix = kernels::empty_like(x.matrix(), DType::fp32);
  kernels::convert(x.matrix(), matrix);
  // A quantiser may clip an infinity away, so the step's overflow flag must see its input.
  if (table_ != nullptr)
    kernels::quantize(kernels::amax(matrix).reshape({1, 1}), format_named("e4m3"),
                      {.non_finite = table_->non_finite()});
  const NoGrad nothing_to_record;
  const Autocast unrounded(DType::fp32);
  Tensor rounded = quantizer->round(matrix, axis, random);
  const std::string origin = fmt::format("the result of the quantiser {}", quantizer->name());
  kernels::require_floating(origin, rounded, matrix.shape());
  kernels::require_one_device(origin, matrix, rounded);
  return rounded;
}

// Adds the tensor-parallel rank to the name, or else all parts of a split layer would round with the same
// random numbers.
std::string QuantizedLinear::noise_name(const Operand& operand) const {
  const Communicator* others = ParameterStorage::of(weight_).split_over();
  return others == nullptr ? operand.name : fmt::format("{}/{}", operand.name, others->rank());
}

bool QuantizedLinear::rounds_as_exported(const Uses& uses) const {
  return straight_through_ && &uses != &gradient_ && uses.first.spec.format.element.packed();
}

std::optional<kernels::OperandRequest> QuantizedLinear::request(const Shape& shape, const Uses& uses,
                                                                Wanted wanted) const {
  const ForwardContext& context = current_context();
  LinearObserver* observer = context.hooks.observer;
  if ((observer != nullptr && !observer->allows_fusion()) || context.hooks.first_non_finite != nullptr ||
      rounds_as_exported(uses) || (uses.second_from_first && wanted.second) || uses.first.needs_own_pass() ||
      uses.second.needs_own_pass()) {
    return {};
  }
  kernels::OperandRequest request{.alike = uses.alike()};
  if (wanted.first) request.rowwise = request_for(uses.first, shape, wanted.batched);
  if (wanted.second)
    request.columnwise = request_for(uses.alike() ? uses.first : uses.second, shape, wanted.batched);
  if (observer == nullptr) return request;
  request.observe = [this, &uses, observer](const Tensor& source, const kernels::Orientations& out) {
    if (out.rowwise.defined()) observer->rounded(weight_, uses.first.index, source, out.rowwise, false);
    if (const auto& [matrix, transposed] = out.columnwise; matrix.defined())
      observer->rounded(weight_, uses.second.index, source, matrix, transposed);
  };
  return request;
}

kernels::Orientations QuantizedLinear::quantize(const Incoming& incoming, const Uses& uses,
                                                Wanted wanted) const {
  if (incoming.rounded) return *incoming.rounded;
  const kernels::Activated& x = incoming.source;
  if (const auto in_one_pass = request(x.shape(), uses, wanted)) return in_one_pass->from(x);
  const kernels::QuantizeRequest first = request_for(uses.first, x.shape(), wanted.batched);
  const kernels::QuantizeRequest second =
      uses.alike() ? first : request_for(uses.second, x.shape(), wanted.batched);
  if (rounds_as_exported(uses)) {
    const Tensor source = x.value();
    const QuantizedTensor codes =
        &uses == &weights_ ? as_exported(source) : kernels::quantize(source, first.spec, first.options);
    if (LinearObserver* observer = current_context().hooks.observer) {
      for (const Operand* operand : {&uses.first, &uses.second})
        observer->rounded(weight_, operand->index, source, codes, false);
    }
    return {codes, {wanted.second ? codes : QuantizedTensor()}};
  }

  const Tensor value = x.value();
  kernels::Orientations out;
  if (wanted.first || (wanted.second && uses.second_from_first))
    out.rowwise = quantize_along(1, value, uses.first, first, wanted.batched).matrix;
  if (!wanted.second) return out;
  const Tensor source = uses.second_from_first ? kernels::dequantize(out.rowwise) : value;
  out.columnwise = quantize_along(0, source, uses.second, second, wanted.batched);
  return out;
}

DType QuantizedLinear::weight_dtype() const { return rounds_as_exported(weights_) ? DType::fp32 : compute_; }

Tensor QuantizedLinear::forward_grid(const Tensor& weight) const {
  Tensor grid = kernels::dequantize(
      quantize(weight, weights_, {.first = true, .second = false, .batched = false}).rowwise);
  const Operand& operand = weights_.first;
  return operand.rotation.size > 1 ? kernels::inverse_hadamard(grid, 1, rotation_of(operand)) : grid;
}

// Quantises the weight as an export would. If a tensor-parallel split cuts through a scale's block, the whole
// matrix is gathered and quantised, so that the scales match the export's.
QuantizedTensor QuantizedLinear::as_exported(const Tensor& master) const {
  const ParameterStorage& storage = ParameterStorage::of(weight_);
  const kernels::QuantizeRequest cast = request_for(weights_.first, master.shape(), false);
  if (const auto& grid = ParameterStorage::grid(weight_); grid && grid->suits(cast.spec)) {
    const QuantizedTensor whole = grid->round(storage.joined(master), cast.options.non_finite);
    return storage.split_over() == nullptr
               ? whole
               : QuantizedTensor::plain(storage.own_part(kernels::dequantize(whole)));
  }
  const auto& [rows, columns] = cast.spec.block;
  const Communicator* across = ranks_along(Split::Along::inputs);
  const bool blocks_are_whole =
      cast.spec.tensor_scale == TensorScale::none && rows == 1 &&
      (across == nullptr ||
       (columns > 0 && std::ranges::all_of(weight_.split()->sections, [&, width = columns](int64_t size) {
          return size % (width * across->size()) == 0;
        })));
  if (storage.split_over() == nullptr || blocks_are_whole)
    return kernels::quantize(master, cast.spec, cast.options);
  return QuantizedTensor::plain(storage.own_part(
      kernels::dequantize(kernels::quantize(storage.joined(master), cast.spec, cast.options))));
}

// A GPU's GEMM needs the bias in the result's dtype, so this converts it and caches the copy.
Tensor QuantizedLinear::rounded_bias(const Parameter& bias, const Tensor& out) {
  if (out.device() == Device::cpu) return {};
  if (rounded_bias_.first != &bias || rounded_bias_.second.dtype() != out.dtype())
    rounded_bias_ = {&bias, kernels::converted(bias.value(), out.dtype())};
  return rounded_bias_.second;
}

QuantizedTensor QuantizedLinear::operand_of(const QuantizedTensor& matrix) const {
  return straight_through_ || weight_.is_packed() ? for_tensor_cores(matrix, compute_) : matrix;
}

kernels::Orientations QuantizedLinear::weights(int64_t outputs, Wanted wanted) {
  ParameterStorage& storage = ParameterStorage::of(weight_);
  if (const auto packed = storage.packed()) return {{}, {packed->matrix()}};
  const auto quantized = [&](bool first, bool second) {
    return quantize(leading(storage.value(weight_dtype()), weight_.local_shape().with(0, outputs)), weights_,
                    {first, second, false});
  };
  if (storage.is_gathered_per_use()) {
    const ForwardContext& context = current_context();
    const QuantizedTensor codes =
        table_ != nullptr && context.hooks.observer == nullptr && !context.precision.use_current_scales
            ? storage.codes()
            : QuantizedTensor();
    if (!codes.defined()) return quantized(wanted.first, wanted.second);
    return {codes, wanted.second ? kernels::as_columnwise(codes) : kernels::ColumnwiseOperand()};
  }
  if (quantized_weights_.rowwise.rows != outputs ||
      (wanted.second && !quantized_weights_.columnwise.matrix.defined())) {
    quantized_weights_ = quantized(true, wanted.second || is_training());
  }
  return quantized_weights_;
}

}  // namespace mantissa
