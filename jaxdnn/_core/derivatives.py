"""The ways to give an op derivatives that run on natives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.candidate import Candidate
from jaxdnn._core.op import Definition, Natives, Op, typed_like
from jaxdnn._core.partition import sharded_like
from jaxdnn._core.sections import widths_of
from jaxdnn._core.spatial import SpatialRule


@dataclass(frozen=True)
class _Linearised:
    """The spec of a tangent primitive: what its transpose must know of the original call."""

    spec: Any
    implementation: str | None
    saved: int  # How many of the operands are not tangents.
    types: tuple[tuple[str, tuple[int, ...], Any], ...] = ()  # Results, without their leading axes.

    @property
    def axis_name(self) -> tuple[Any, ...]:
        return getattr(self.spec, "axis_name", ())

    @property
    def batched(self) -> Collection[str]:
        return getattr(self.spec, "batched", ())


class _Tangent(Op):
    """Forward mode, as the transpose of the backward pass's definition."""

    def kept_results(self, call: Call) -> Collection[str]:
        """The backward pass reads a gradient for the first, and for those that its spec seeds."""
        seeded = getattr(call.spec.spec, "seeded", ())
        return (call.spec.types[0][0], *(f"d{name}" for name in seeded))

    def result_types(self, call: Call, avals: Sequence[Any]) -> list[Any]:
        """Known already. Tracing the definition would take most of `grad`'s time."""
        some = next(a for name, a in zip(call.operands, avals) if self.is_batched(call, name))
        types = {
            name: (some.shape[: self.leading_ndim(call, name)] + shape, dtype)
            for name, shape, dtype in call.spec.types
        }
        return [typed_like(some, *types[name]) for name in call.results]

    def define(self, call: Call, arrays: Arrays) -> Mapping[str, Any]:
        linearised: _Linearised = call.spec
        names = call.operands[linearised.saved :]
        saved = {name: arrays[name] for name in call.operands[: linearised.saved]}
        some = next(arrays[name] for name in call.operands if self.is_batched(call, name))

        def pull_back(seeds: dict[str, Any]) -> list[Any]:
            gradients = self.definition(linearised.spec, Arrays(saved | seeds))
            return [gradients[name] for name in names]

        def zeros(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
            batch = some.shape[: call.batch_ndim * self.is_batched(call, name)]
            value = jnp.zeros(batch + shape, dtype)
            varying = tuple(jax.typeof(some).manual_axis_type.varying)
            return lax.pcast(value, varying, to="varying") if varying else value

        origin = {name: zeros(name, shape, dtype) for name, shape, dtype in linearised.types}
        return jax.vjp(pull_back, origin)[1]([arrays[name] for name in names])[0]


class _DeferredTangent(Op):
    """Tangents that are rarely used, so their definition is traced only if they are.

    Its operands are another op's operands and results, and then the tangents of those operands.
    """

    def result_types(self, call: Call, avals: Sequence[Any]) -> list[Any]:
        types = dict(zip(call.operands, avals))
        return [types[name.removeprefix("d")] for name in call.results]

    def define(self, call: Call, arrays: Arrays) -> Mapping[str, Any]:
        linearised: _Linearised = call.spec
        saved = {name: arrays[name] for name in call.operands[: linearised.saved]}
        moving = {name[1:]: arrays[name] for name in call.operands[linearised.saved :]}

        def of_moving(values: dict[str, Any]) -> dict[str, Any]:
            results = self.definition(linearised.spec, Arrays(saved | values))
            return {name: results[name.removeprefix("d")] for name in call.results}

        return jax.jvp(of_moving, [{name: saved[name] for name in moving}], [moving])[1]

    def transpose_of_jvp(self, cts: Sequence[Any], *args: Any, call: Call) -> list[Any]:
        if all(isinstance(ct, ad.Zero) for ct in cts):
            return [None] * len(args)
        return super().transpose_of_jvp(cts, *args, call=call)


class Backward:
    """Gives `op` a backward pass, which is an op of its own.

    It takes what `saves(spec, operands)` lists of the forward operands and results, and `dy` for
    each differentiable result `y`. It returns `dx` for each operand `x` that is wanted. A result
    whose name ends in "?", such as a shortcut, never comes without the first.
    A saved result that is not differentiable has no tangent, so where a second derivative depends
    on it, `definition` must compute it again from the operands.

    A spec may have another, `differentiated`, which is that of its backward pass, and
    `before_a_backward_pass`, which is then that of its forward pass.

    `also(spec)` may name more results, which `others` defines. They get its tangents, which cost
    nothing where they are unused.
    """

    def __init__(
        self,
        op: Op,
        definition: Definition,
        natives: Natives,
        *,
        saves: str | Callable[[Any, Arrays], str],
        differentiable: str = "y",
        also: Callable[[Any], str] = lambda spec: "",
        others: Definition | None = None,
        candidates: Sequence[Candidate] = (),
        outline: Definition | None = None,
        types: Definition | None = None,
        spatial: SpatialRule | None = None,
    ) -> None:
        self._op, self._saves, self._also = op, saves, also
        self._differentiable = differentiable.replace("?", "").split()
        self._always = self._differentiable[:1] if "?" in differentiable else []
        options: dict[str, Any] = dict(
            batched=" ".join(f"{name} d{name}" for name in op.batched),
            independent=op.independent,
            composite=op.composite,
        )
        self.gradient = Op(
            f"{op.name}_grad",
            definition,
            natives,
            candidates=candidates,
            outline=outline,
            types=types,
            labels=op.labels,
            spatial=spatial,
            **options,
        )
        labels = lambda linearised, *array: op.labels(linearised.spec, *array)
        self._tangent = _Tangent(f"{op.name}_jvp", definition, {}, labels=labels, **options)
        self._tangent.transpose = self._transpose
        if others:
            options |= dict(composite=False, labels=labels)
            self._of_others = _DeferredTangent(f"{op.name}_others_jvp", others, {}, **options)
        op.jvp = self._jvp
        op.rules_take_sections = self._tangent.rules_take_sections = lambda call: True

    def saved(self, spec: Any, operands: Arrays) -> list[str]:
        """In `saves`, a name that ends in "?" is an optional operand."""
        listed = self._saves if isinstance(self._saves, str) else self._saves(spec, operands)
        return [n.rstrip("?") for n in listed.split() if n[-1] != "?" or n[:-1] in operands]

    def push_forward(
        self,
        call: Call,
        saved: Mapping[str, Any],
        moving: Mapping[str, Any],
        outs: Mapping[str, Any],
    ) -> Arrays:
        """The tangents of `outs`, through a primitive that transposes into the backward pass."""
        types = tuple(
            (f"d{name}", out.shape[self._op.leading_ndim(call, name) :], out.dtype)
            for name, out in outs.items()
        )
        douts = self._tangent.bind(
            call,
            {**saved, **{f"d{name}": t for name, t in moving.items()}},
            spec=_Linearised(call.spec, call.implementation, len(saved), types),
            implementation="xla",
            results=tuple(name for name, _, _ in types),
            sections=tuple((f"d{n}", widths) for n, v in outs.items() if (widths := widths_of(v))),
        )
        return Arrays(zip(outs, douts.values()))

    def _jvp(self, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        live = [name for name in call.results if name in self._differentiable]
        live = [*dict.fromkeys(self._always + live)] if live else []
        backward = replace(call, spec=getattr(call.spec, "differentiated", call.spec))
        names = self.saved(backward.spec, args) if live else []
        extra = [*live, *(name for name in names if name not in args)]
        spec = getattr(call.spec, "before_a_backward_pass", call.spec)
        outs = self._op.bind(
            call, args, spec=spec, results=tuple(dict.fromkeys([*call.results, *extra]))
        )
        douts = Arrays()
        if live:
            saved = {name: (args | outs)[name] for name in names}
            douts = self.push_forward(backward, saved, moving, {name: outs[name] for name in live})
        if others := [name for name in self._also(call.spec).split() if name in call.results]:
            known = {**args, **{name: outs[name] for name in others}}
            tangents = self._of_others.bind(
                call,
                known | {f"d{name}": t for name, t in moving.items()},
                spec=_Linearised(call.spec, call.implementation, len(known)),
                implementation="xla",
                results=tuple(f"d{name}" for name in others),
            )
            douts.update(zip(others, tangents.values()))
        return outs, douts

    def _transpose(self, cts: Any, *args: Any, call: Call) -> list[Any]:
        linearised: _Linearised = call.spec
        given = Arrays(zip(call.operands, args))
        saved = {name: given[name] for name in call.operands[: linearised.saved]}
        seeds = {n: ad.instantiate_zeros(ct) for n, ct in zip(call.results, cts)}
        gradients = self.gradient.bind(
            call,
            saved | seeds,
            spec=linearised.spec,
            implementation=linearised.implementation,
            results=tuple(name for name, a in given.items() if ad.is_undefined_primal(a)),
        )
        return cotangents(given, gradients)


class Multilinear:
    """Rules for ops that are each other's transposes. Every order of derivative stays native.

    Each keyword is an array, and the op that computes it from all the others: for a convolution,
    `y=`, `x=` and `w=`. Two ops make a linear map and its transpose.
    """

    def __init__(self, **producers: Op) -> None:
        self.producers = producers

    def install(self) -> None:
        for name, op in self.producers.items():
            op.jvp, op.transpose = partial(self.jvp, name), partial(self.transpose, name)

    def produce(self, call: Call, name: str, known: Mapping[str, Any]) -> Arrays:
        operands = {other: known[other] for other in self.producers if other != name}
        return self.producers[name].bind(call, operands, results=(name,))

    def jvp(self, name: str, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        terms = [self.produce(call, name, args | {n: t})[name] for n, t in moving.items()]
        return self.produce(call, name, args), Arrays({name: reduce(lax.add, terms)})

    def transpose(self, name: str, cts: Any, *args: Any, call: Call) -> list[Any]:
        given = Arrays(zip(call.operands, args))
        unknown = [n for n, a in given.items() if ad.is_undefined_primal(a)]
        if len(unknown) != 1:
            raise NotImplementedError(f"{self.producers[name].name} is not linear in {unknown}")
        known = given | {name: ad.instantiate_zeros(cts[0])}
        return cotangents(given, self.produce(call, unknown[0], known))


def cotangents(given: Arrays, values: Mapping[str, Any]) -> list[Any]:
    """What a transposition rule returns: a value for each operand that is not known."""
    typed = lambda value, aval: value if widths_of(value) else sharded_like(value, aval)
    return [
        typed(values[n], a.aval) if ad.is_undefined_primal(a) else None for n, a in given.items()
    ]
