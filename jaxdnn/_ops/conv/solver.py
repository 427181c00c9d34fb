"""Runs one pass of a convolution through its rewrites, and then on a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._ops.conv.kernel import Solve, solve_peeled
from jaxdnn._ops.conv.rewrites import Rewriter
from jaxdnn._ops.conv.spec import Y_SUM, Problem


@dataclass(frozen=True)
class Solver:
    """`on_kernel` solves the problem that the rewrites leave."""

    site: Site
    on_kernel: Solve
    takes_groups: bool = True

    def rewritten(
        self, problem: Problem, a: Arrays, steps: Sequence[Rewriter]
    ) -> Mapping[str, Array]:
        if not steps:
            return self._merging_vmaps(problem, a)
        spec, result = problem.spec, problem.result
        rewrite = steps[0](spec)
        if rewrite is None:
            return self.rewritten(problem, a, steps[1:])
        back = rewrite.maps.get(result)
        if back and result == "x" and spec.epilogue and "x" not in rewrite.reshaped:
            refusal = lambda _: f"it would not commute with a rewrite ({rewrite.note})"
            return solve_peeled(
                self.site, problem, a, refusal, partial(self.rewritten, steps=steps)
            )
        self.site.notes.append(rewrite.note)
        # The epilogue's arrays lie as the result does.
        alike = ("tensor", "channel") if rewrite.spec.outputs != spec.outputs else ("tensor",)
        maps = {**rewrite.maps, **dict.fromkeys(spec.epilogue.whole.reads(*alike), back)}
        mapped = Arrays((name, f(v) if (f := maps.get(name)) else v) for name, v in a.items())
        restated = Problem.of(result, rewrite.spec, mapped)._replace(sums_y=problem.sums_y)
        out = self.rewritten(restated, mapped, steps[1:])
        if back is None:
            return out
        origin = jnp.zeros_like(out[result], shape=problem.shape(result))
        return {n: v if n == Y_SUM else jax.vjp(back, origin)[1](v)[0] for n, v in out.items()}

    def _merging_vmaps(self, problem: Problem, a: Arrays) -> Mapping[str, Array]:
        """A vmap over weights becomes more feature groups, and so stays one launch."""
        # XLA cannot partition those.
        if self.site.shards.names or not self.takes_groups or not self.site.call.instances:
            return self.on_kernel(problem, a)

        @jax.custom_batching.custom_vmap
        def solve(arrays: dict[str, Array]) -> dict[str, Array]:
            return dict(self.on_kernel(problem, Arrays(arrays)))

        @solve.def_vmap
        def merge(size: int, mapped: Any, arrays: dict[str, Array]) -> tuple[Any, Any]:
            def merged(v: Array, is_mapped: bool) -> Array:
                v = jnp.moveaxis(v if is_mapped else lax.broadcast(v, [size]), 0, -2)
                return v.reshape(*v.shape[:-2], -1)

            sizes = {k: size * getattr(problem.spec, k) for k in ("inputs", "outputs", "groups")}
            operands = Arrays(jax.tree.map(merged, arrays, mapped[0]))
            out = self._merging_vmaps(
                problem._replace(spec=replace(problem.spec, **sizes)), operands
            )
            apart = lambda v: jnp.moveaxis(v.reshape(*v.shape[:-1], size, -1), -2, 0)
            return {name: apart(v) for name, v in out.items()}, dict.fromkeys(out, True)

        return solve(dict(a))
