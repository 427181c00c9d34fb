"""The launches of cc/cpu/norm.cc, which fuses a residual, a named activation and a ReLU's mask."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdnn._fusion import bit_mask
from jaxdnn._fusion.activation import Activation
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.evaluation import evaluate
from jaxdnn._fusion.expression import Z
from jaxdnn._fusion.peeling import Fixed, fixed_form, peel, unless_plain_ending
from jaxdnn._ops.arguments import like
from jaxdnn._ops.norm import definition
from jaxdnn._ops.norm.natives import Kernels, Small, ending_in_xla


class OnCpu(Kernels):
    def _run(
        self,
        name: str,
        operands: Mapping[str, Any],
        results: Any,
        activation: Activation,
        **more: Any,
    ) -> dict[str, Array]:
        options: dict[str, Any] = (
            dict(pooled=self.view.pooled, eps=self.spec.eps) | activation.attributes | more
        )
        out = self.site.run(
            name, self.operands | dict(operands), results, reads_half=True, **options
        )
        full = {key: self.view.restore_full(out[key]) for key in ("y", "dx", "dz") if key in out}
        return out | full

    def _takes_whole(self, masked: bool) -> Fixed | None:
        """For the backward pass, to which a residual after the activation makes no difference."""
        chain = self.spec.epilogue
        chain = chain[:1] if [step.kind for step in chain] == ["activation", "residual"] else chain
        if unless_plain_ending(chain):
            return None
        fixed = fixed_form(chain)
        return fixed if not masked or fixed.activation.name == "relu" else None

    def normalise(self, stats: Small, epilogue: Chain | None) -> dict[str, Array]:
        view, x = self.view, self.operands["x"]
        results: dict[str, Any] = {} if stats else dict(mean=view.statistic, var=view.statistic)
        if epilogue is None:
            return self._run("norm", {}, results, Activation(), measure=True)
        peeled = peel(epilogue, unless_plain_ending)
        fixed, masks = fixed_form(peeled.taken), self.site.wants("mask") and self._takes_whole(True)
        mask = like(bit_mask.shape(x.shape, x.dtype), jnp.uint8) if masks else None
        results = dict(y=x, mask=mask) | results
        operands = dict(stats, residual=view.full(self.a.get(fixed.residual or "")))
        out = self._run("norm", operands, results, fixed.activation, measure=not stats)
        if masks:
            return out | dict(mask=out["mask"].reshape(*self.a.x.shape[:-1], -1))
        self.site.notes.extend(peeled.notes)
        return (
            out
            | evaluate(peeled.rest.whole.emitting("y"), out["y"], self.a, axes=self.spec.axes)[1]
        )

    def gradients(self, dy: Array, prologue: Step, given: Small, dx: bool) -> dict[str, Array]:
        a, view, x = self.a, self.view, self.operands["x"]
        fixed = self._takes_whole("mask" in a) if prologue != Step() else Fixed()
        if not fixed:
            self.site.notes.append("XLA takes the gradient back through the epilogue")
            z = definition.normalise(self.spec, a, a.mean, a.var)
            dz, results = definition.undo_epilogue(self.spec, a, z)
            dz = dz.astype(dy.dtype)
            return results | self.gradients(dz, Step(), given, dx) | dict(dz=dz)
        saved = {name: a[name] for name in prologue.reads() if name in a}
        gates = {
            "mask" if name == "mask" else "residual": view.full(v) for name, v in saved.items()
        }
        sums = {} if "offset" in given else dict(dscale=view.statistic, dbias=view.statistic)
        out = self._run(
            "norm_grad",
            dict(given, dy=view.full(dy)) | gates,
            sums | dict(dz=x if gates else None, dx=x if dx else None),
            fixed.activation,
            frozen=self.spec.frozen,
        )
        out |= ending_in_xla(self.site, self.spec, a, out["dx"]) if dx else {}
        return out | {name: dy if e is Z else out["dz"] for name, e in prologue.emits}
