#include "common/optimizer.h"

#include "cpu/parallel.h"
#include "cpu/targets.h"
#include "cpu/types.h"

namespace jaxdnn::cpu {
namespace {

template <typename T, typename Gradient>
void Update(const Optimizer& optimizer, const Leaf& leaf, int64_t begin, int64_t end) {
  using A = Wide<T>;
  const Rule<A> rule(leaf);
  for (int64_t i = begin; i < end; ++i) {
    A p = A(static_cast<const T*>(leaf.parameter)[i]);
    A first = static_cast<const A*>(leaf.states[0])[i];
    const A g = A(static_cast<const Gradient*>(leaf.gradient)[i]);
    if (optimizer.adam) {
      A second = static_cast<const A*>(leaf.states[1])[i];
      rule.Adam(optimizer.variant, p, g, first, second);
      static_cast<A*>(leaf.new_states[1])[i] = second;
    } else {
      rule.Sgd(optimizer.variant, p, g, first);
    }
    static_cast<A*>(leaf.new_states[0])[i] = first;
    static_cast<T*>(leaf.new_parameter)[i] = T(p);
  }
}

}  // namespace

void Optimize(const Call& call) {
  const Optimizer optimizer(call);
  for (const Leaf& leaf : optimizer.Leaves(call)) {
    DispatchFloat(leaf.type, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      const auto update = leaf.wide_gradient ? Update<T, Wide<T>> : Update<T, T>;
      ParallelFor(call, leaf.size, 4,
                  [&](int64_t begin, int64_t end) { update(optimizer, leaf, begin, end); });
    });
  }
}

}  // namespace jaxdnn::cpu
