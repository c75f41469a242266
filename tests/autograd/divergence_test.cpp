#include <cmath>

#include "autograd/chunked_head.h"
#include "autograd/ops.h"
#include "nn/layers.h"
#include "tests/support/expectations.h"
#include "tests/support/gradient_check.h"

namespace mantissa::test {
namespace {

Doubles log_softmax_of(std::span<const double> logits) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  Doubles result(logits.begin(), logits.end());
  for (double& value : result) value -= std::log(total);
  return result;
}

TEST(Divergence, FollowsItsDefinition) {
  for (const auto& [classes, padding, dtype] :
       {std::tuple{1, 0, DType::fp32}, {37, 3, DType::fp32}, {2501, 7, DType::bf16}}) {
    const int64_t columns = classes + padding;
    const Tensor logits = random_tensor({4, columns}, 1, dtype, 3),
                 reference = random_tensor({4, classes}, 2, DType::fp32, 3);
    for (const Tensor& both : {logits, reference})
      both.flat().slice(classes - 1, 1).copy_from(kernels::converted(tensor_of({1}, {14}), both.dtype()));
    const std::vector<int32_t> targets{0, kIgnoredTarget, classes - 1, classes / 2};
    const Doubles ours = doubles(logits), theirs = doubles(reference);
    Doubles results(16), gradient(4 * columns);
    for (const int64_t row : {0, 2, 3}) {
      const Doubles q = log_softmax_of(std::span(ours).subspan(row * columns, classes)),
                    p = log_softmax_of(std::span(theirs).subspan(row * classes, classes));
      const double log_sum = ours[row * columns] - q[0];
      for (int64_t i = 0; i < classes; ++i) {
        results[4 * row] += std::exp(p[i]) * (p[i] - q[i]);
        gradient[row * columns + i] = 0.5 * (std::exp(q[i]) * (1 + 0.02 * log_sum) - std::exp(p[i]));
      }
      results[4 * row + 1] = 1;
      results[4 * row + 2] =
          std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin() ? 1 : 0;
      results[4 * row + 3] = -q[targets[row]];
    }
    const Tensor losses = blank({4, 4}), at_logits = blank({4, columns});
    kernels::divergence(
        {logits, ids_of({4}, targets), kIgnoredTarget, losses, at_logits, scalar(0.5F), padding, {}, 0.01F},
        reference);
    EXPECT_TRUE(close(losses, results, 2e-6)) << classes;
    EXPECT_TRUE(close(at_logits, gradient, 1e-5)) << classes;
  }
}

struct TwoHeads : Module {
  Linear student{this, "student", 6, 11, {.bias = false}};
  Linear teacher{this, "teacher", 4, 11, {.bias = false}};
};

TEST(Divergence, IsZeroFromItselfAndHasTheGradientOfItsValue) {
  const Tensor targets = ids_of({3}, {1, kIgnoredTarget, 4}), hidden = random_tensor({3, 6}, 1);
  for (const float cap : {0.0F, 1.5F}) {
    TwoHeads heads;
    heads.teacher.freeze();
    heads.initialize(1, device());
    const Logits own{hidden, &heads.student.weight};
    EXPECT_EQ(kl_divergence(own, own, targets).mean().value().item(), 0);
    const Logits taught{random_tensor({3, 4}, 2), &heads.teacher.weight, cap};
    const Var theirs = log_softmax(taught), ours = log_softmax(Logits{hidden, &heads.student.weight, cap});
    const Doubles by_row = doubles(sum(exp(theirs) * (theirs - ours), 1).value());
    EXPECT_NEAR(kl_divergence({hidden, &heads.student.weight, cap}, taught, targets).mean().value().item(),
                (by_row[0] + by_row[2]) / 2, 1e-6);
    EXPECT_TRUE(gradients_match(
        {hidden},
        [&](const auto& x) {
          return kl_divergence({x[0], &heads.student.weight, cap}, taught, targets).sum();
        },
        &heads.student));
  }
}

}  // namespace
}  // namespace mantissa::test
