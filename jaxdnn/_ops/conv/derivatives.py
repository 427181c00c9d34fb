"""The one derivative rule of `epilogue(op(prologue(source), w))`.

Its tangent has three parts, each of which transposes into a call of the backward pass:

- `op(prologue'(tangent of source), w)`, into the data gradient, with the prologue's adjoint as its
  epilogue;
- `op(prologue(source), tangent of w)`, into the weight gradient, with the same prologue;
- `epilogue'` of their sum, into `epilogue_grad`, whose result both of those read.

Where `epilogue_grad` would make a pass only to sum a bias's gradient, the bias's tangent joins the
second part instead, and so the weight gradient gives that sum.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.derivatives import Multilinear, cotangents
from jaxdnn._core.op import Op
from jaxdnn._core.sections import whole
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.chain import Chain, Step, unused
from jaxdnn._fusion.evaluation import hoist
from jaxdnn._fusion.expression import Z, channel
from jaxdnn._fusion.peeling import has_arithmetic_by_channel
from jaxdnn._ops import epilogue
from jaxdnn._ops.arguments import like, wide_type
from jaxdnn._ops.conv.definition import y_sum
from jaxdnn._ops.conv.spec import SOURCES, Y_SUM
from jaxdnn._ops.epilogue import EpilogueSpec

_PROLOGUE = Op("prologue", epilogue.definition, {}, batched="x y")


def _is_bare(call: Call, operands: Arrays) -> bool:
    dtypes = {(a.aval if ad.is_undefined_primal(a) else a).dtype for a in operands.values()}
    return call.spec == call.spec.bare and len(dtypes) == 1


def _bias_of(chain: Chain) -> str:
    """The bias that a chain starts with and reads only there. Without one, the name is empty."""
    first = chain[:1].whole
    if first.kind == "bias" and first.value.args[1].op == "channel":
        (name,) = first.reads()
        return "" if name in chain[1:].operands else name
    return ""


class FusedRules(Multilinear):
    def install(self) -> None:
        super().install()
        self.producers["y"].rules_take_sections = lambda call: not call.widths("y")

    def jvp(self, name: str, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        if Y_SUM in call.results:
            return self._with_y_sum_apart(call, args, moving)
        if _is_bare(call, args) and name not in call.spec.fp8_passes:
            return super().jvp(name, call, args, moving)
        if name == "w":
            return self._with_prologue_apart(call, args, moving)
        spec, dtype = call.spec, args[SOURCES[name]].dtype
        moves_by_channel = moving.keys() & spec.epilogue.whole.reads("channel")
        if moves_by_channel and has_arithmetic_by_channel(spec.epilogue):
            return self._with_hoisted_arithmetic(name, call, args, moving)
        ending = EpilogueSpec(
            spec.epilogue,
            tuple(n for n in spec.epilogue.operands if n in moving),
            tuple(n for n in spec.epilogue.whole.results if n in call.results),
            spec.stays_channels_first,
            len(spec.axes),
        )
        bias, beside_w = _bias_of(spec.epilogue), {}
        if name == "y" and {"w", bias} <= moving.keys() and not ending.backward.reads("tensor"):
            beside_w = {bias: moving[bias]}
            ending = replace(ending, moving=tuple(n for n in ending.moving if n != bias))
        outs, saved = self._forward(name, call, args, ending)
        if name in spec.fp8_passes:  # Rounding is not linear, so the tangents do without it.
            call = replace(call, spec=replace(spec, fp8_passes=spec.fp8_passes.replace(name, "")))
        args, moving = (Arrays(a, w=a.w.astype(dtype)) if "w" in a else a for a in (args, moving))

        douts, terms = Arrays(), []
        if moving.keys() & {SOURCES[name], *spec.prologue.operands}:
            douts = self._through_source(name, call, args, moving)
            terms.append(douts[name])
        if "w" in moving:
            terms.append(self._through_weight(name, call, args, moving.w, beside_w))
        douts[name] = reduce(lax.add, terms) if terms else jnp.zeros_like(outs[name])
        if spec.epilogue:
            own = None if call.implementation == "cudnn" else call.implementation
            tangents = dict(x=douts[name], **{n: moving[n] for n in ending.moving})
            results = dict(y=outs[name], **{n: outs[n] for n in ending.seeded})
            of_ending = replace(call, spec=ending, implementation=own)
            ends = epilogue.BACKWARD.push_forward(of_ending, saved, tangents, results)
            douts |= {name: ends.pop("y"), **ends}
        return outs, douts

    def _with_hoisted_arithmetic(
        self, name: str, call: Call, args: Arrays, moving: Arrays
    ) -> tuple[Arrays, Arrays]:
        """A frozen norm's four gradients then follow from two sums over the tensor."""
        chain, source = call.spec.epilogue, args[SOURCES[name]]
        shape = (*source.shape[: len(call.instances)], call.spec.core_shape(name)[-1])
        row = like(shape, wide_type(source.dtype))
        hoisted, operands = hoist(chain, args, row)
        _, tangents = jax.jvp(
            lambda some: hoist(chain, args | some, row)[1],
            [{n: args[n] for n in moving}],
            [dict(moving)],
        )
        new = Arrays((n, t) for n, t in tangents.items() if n in moving or n not in args)
        return self.jvp(
            name, replace(call, spec=replace(call.spec, epilogue=hoisted)), Arrays(operands), new
        )

    def _with_y_sum_apart(self, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        outs, douts = self.jvp("w", replace(call, results=("w",)), args, moving)
        outs[Y_SUM] = y_sum(args.y, len(call.instances))
        if "y" in moving:
            douts[Y_SUM] = y_sum(moving.y, len(call.instances))
        return outs, douts

    def _with_prologue_apart(
        self, call: Call, args: Arrays, moving: Arrays
    ) -> tuple[Arrays, Arrays]:
        """For a weight gradient, which only a second derivative differentiates."""

        def apart(moved: dict[str, Any]) -> dict[str, Any]:
            known = Arrays(args | moved)
            known["x"] = self._prologue("w", call, known)
            return dict(self.produce(replace(call, spec=call.spec.bare), "w", known))

        _, douts = jax.jvp(apart, [{n: args[n] for n in moving}], [dict(moving)])
        return self.producers["w"].bind(call, args), Arrays(douts)

    def _forward(
        self, name: str, call: Call, args: Arrays, ending: EpilogueSpec
    ) -> tuple[Arrays, Arrays]:
        """The call's results, and what the epilogue's adjoint reads."""
        chain, place = call.spec.epilogue, ending.saving.place
        results, kept = [name, *call.results], unused("saved", [*args, *chain.whole.results])
        if place is not None:
            chain = chain[:place] + Chain.emit(kept) + chain[place:]
            results.append(kept)
        spec, wanted = replace(call.spec, epilogue=chain), tuple(dict.fromkeys(results))
        outs = self.producers[name].bind(call, args, spec=spec, results=wanted)
        known = args | {adjoint.RESULT.label: outs[name], adjoint.SAVED.label: outs.get(kept)}
        return outs, Arrays((n, known[n]) for n in ending.backward.reads() if n in known)

    @staticmethod
    def _prologue(name: str, call: Call, args: Arrays) -> Any:
        chain, source = call.spec.prologue.only(()), args[SOURCES[name]]
        if chain.whole.value is Z:
            return source
        operands = dict(x=source, **{n: args[n] for n in chain.operands})
        spec = EpilogueSpec(chain, spatial=len(call.spec.axes))
        return _PROLOGUE.bind(call, operands, spec=spec, implementation=None, results=("y",)).y

    def _through_weight(
        self, name: str, call: Call, args: Arrays, direction: Any, bias: dict[str, Any]
    ) -> Any:
        """`bias` has the tangent of one, or nothing."""
        prologue, source = call.spec.prologue.only(()), args[SOURCES[name]]
        if name == "x":  # A weight gradient takes a prologue only on x.
            prologue, source = Chain(), self._prologue(name, call, args)
        operands = {SOURCES[name]: source, "w": direction} | {n: args[n] for n in prologue.operands}
        adding = Chain.of(*(Z + channel(n) for n in bias))
        spec = replace(call.spec, prologue=prologue, epilogue=adding)
        return self.producers[name].bind(call, operands | bias, spec=spec, results=(name,))[name]

    def _through_source(self, name: str, call: Call, args: Arrays, moving: Arrays) -> Arrays:
        source, prologue = SOURCES[name], call.spec.prologue.only(call.results)
        known, tangents = dict(args), {}
        for operand in (n for n in prologue.operands if n in moving):
            tangents[operand] = unused(f"t{operand}", known)
            known[tangents[operand]] = moving[operand]
        primal = unused("primal", known)
        known[primal] = args[source]
        chain = adjoint.tangent(prologue, tangents, primal) if prologue else prologue
        direction = (
            moving[source] if source in moving else jax.tree.map(jnp.zeros_like, args[source])
        )
        operands = {source: direction, "w": args.w, **{n: known[n] for n in chain.operands}}
        spec, results = replace(call.spec.bare, prologue=chain), (name, *chain.whole.results)
        return self.producers[name].bind(call, operands, spec=spec, results=results)

    def transpose(self, name: str, cts: Any, *args: Any, call: Call) -> list[Any]:
        given, spec, source = Arrays(zip(call.operands, args)), call.spec, SOURCES[name]
        if Y_SUM in call.results:
            return self.producers[name].transpose_of_jvp(cts, *args, call=call)
        if _is_bare(call, given):
            return super().transpose(name, cts, *args, call=call)
        unknown = tuple(n for n, a in given.items() if ad.is_undefined_primal(a))
        seeds = {n: ct for n, ct in zip(call.results, cts) if not isinstance(ct, ad.Zero)}
        bias = _bias_of(spec.epilogue)
        gradients = {"w": "w", **({bias: Y_SUM} if bias else {})}
        is_product = len(spec.epilogue) == bool(bias) and call.results == ("y",)
        if is_product and {*unknown} == {*gradients} and given.w.aval.dtype == given.x.dtype:
            known = {n: a for n, a in given.items() if n not in unknown}
            known["y"] = ad.instantiate_zeros(cts[0])
            own, wanted = replace(spec, epilogue=Chain()), tuple(gradients.values())
            out = self.producers["w"].bind(call, known, spec=own, results=wanted)
            return cotangents(given, dict(zip(gradients, out.values())))
        step = adjoint.adjoint(spec.prologue, unknown, tuple(seeds))
        is_of_source = name != "w" and "w" not in unknown and adjoint.is_linear(step, unknown)
        if spec.epilogue or not is_of_source:
            return self.producers[name].transpose_of_jvp(cts, *args, call=call)

        seed = seeds.pop(name, None)
        if seed is None:
            some = whole(given[source])
            some = ad.instantiate_zeros(ad.Zero(some.aval)) if source in unknown else some
            leading = some.shape[: self.producers[name].leading_ndim(call, name)]
            seed = jnp.zeros_like(some, shape=spec.shape(name, leading))
        chain = Chain((step,) if step != Step() else ())
        known = given | {f"d{n}": ct for n, ct in seeds.items()}
        operands = {name: seed, "w": given.w, **{n: known[n] for n in chain.operands}}
        results = {n: n if n == source else f"d{n}" for n in unknown}
        out = self.producers[source].bind(
            call, operands, spec=replace(spec.bare, epilogue=chain), results=tuple(results.values())
        )
        return cotangents(given, {n: out[result] for n, result in results.items()})
