"""The ways to give a kernel derivatives that run on natives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.kernel import Definition, Kernel, Natives
from jaxdnn._core.partition import sharded_like


@dataclass(frozen=True)
class _Linearised:
    """The spec of a tangent primitive: what its transpose must know of the original call."""

    spec: Any
    implementation: str | None
    saved: int  # How many of the operands are not tangents.
    types: tuple[tuple[str, tuple[int, ...], Any], ...]  # Results, without their leading axes.

    @property
    def axis_name(self) -> tuple[Any, ...]:
        return getattr(self.spec, "axis_name", ())


class _Tangent(Kernel):
    """Forward mode, as the transpose of the backward pass's definition."""

    def result_types(self, call: Call, avals: Sequence[Any]) -> list[Any]:
        """Known already. Tracing the definition would take most of `grad`'s time."""
        some = next(a for name, a in zip(call.operands, avals) if name in self.batched)
        sharding = some.sharding.update(spec=jax.P())
        types = {
            name: (some.shape[: self.leading_ndim(call, name)] + shape, dtype)
            for name, shape, dtype in call.spec.types
        }
        return [
            some.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)
            for shape, dtype in map(types.__getitem__, call.results)
        ]

    def define(self, call: Call, arrays: Arrays) -> Mapping[str, Any]:
        linearised: _Linearised = call.spec
        names = call.operands[linearised.saved :]
        saved = {name: arrays[name] for name in call.operands[: linearised.saved]}
        some = next(arrays[name] for name in call.operands if name in self.batched)

        def pull_back(cotangents: dict[str, Any]) -> list[Any]:
            gradients = self.definition(linearised.spec, Arrays(saved | cotangents))
            return [gradients[name] for name in names]

        def zeros(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
            batch = some.shape[: call.batch_ndim * (name in self.batched)]
            value = jnp.zeros(batch + shape, dtype)
            varying = tuple(jax.typeof(some).manual_axis_type.varying)
            return lax.pcast(value, varying, to="varying") if varying else value

        origin = {name: zeros(name, shape, dtype) for name, shape, dtype in linearised.types}
        return jax.vjp(pull_back, origin)[1]([arrays[name] for name in names])[0]


class Backward:
    """Gives `kernel` a backward pass, which is a kernel of its own.

    It takes what `saves(spec, operand names)` lists of the forward operands and results, and `dy`
    for each differentiable result `y`. It returns `dx` for each operand `x` that is wanted.
    A saved result that is not differentiable has no tangent, so where a second derivative depends
    on it, `definition` must compute it again from the operands.
    """

    def __init__(
        self,
        kernel: Kernel,
        definition: Definition,
        natives: Natives,
        *,
        saves: str | Callable[[Any, Collection[str]], str],
        differentiable: str = "y",
    ) -> None:
        self._kernel, self._saves, self._differentiable = kernel, saves, differentiable.split()
        options: dict[str, Any] = dict(
            batched=" ".join(f"{name} d{name}" for name in kernel.batched),
            independent=kernel.independent,
        )
        self._gradient = Kernel(f"{kernel.name}_grad", definition, natives, **options)
        self._tangent = _Tangent(f"{kernel.name}_jvp", definition, {}, **options)
        self._tangent.transpose = self._transpose
        kernel.jvp = self._jvp

    def push_forward(
        self,
        call: Call,
        saved: Mapping[str, Any],
        moving: Mapping[str, Any],
        outs: Mapping[str, Any],
    ) -> Arrays:
        """The tangents of `outs`, through a primitive that transposes into the backward pass."""
        types = tuple(
            (f"d{name}", out.shape[self._kernel.leading_ndim(call, name) :], out.dtype)
            for name, out in outs.items()
        )
        douts = self._tangent.bind(
            call,
            {**saved, **{f"d{name}": t for name, t in moving.items()}},
            spec=_Linearised(call.spec, call.implementation, len(saved), types),
            implementation="xla",
            results=tuple(name for name, _, _ in types),
        )
        return Arrays(zip(outs, douts.values()))

    def _jvp(self, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        live = [name for name in call.results if name in self._differentiable]
        if not live:
            return self._kernel.bind(call, args), Arrays()
        listed = self._saves if isinstance(self._saves, str) else self._saves(call.spec, args)
        # A name that ends in "?" is an optional operand. Any other that is no operand is a result.
        names = [n.rstrip("?") for n in listed.split() if n[-1] != "?" or n[:-1] in args]
        extra = [name for name in names if name not in args]
        outs = self._kernel.bind(call, args, results=tuple(dict.fromkeys([*call.results, *extra])))
        saved = {name: (args | outs)[name] for name in names}
        return outs, self.push_forward(call, saved, moving, {name: outs[name] for name in live})

    def _transpose(self, cts: Any, *args: Any, call: Call) -> list[Any]:
        linearised: _Linearised = call.spec
        given = Arrays(zip(call.operands, args))
        saved = {name: given[name] for name in call.operands[: linearised.saved]}
        cotangents = {n: ad.instantiate_zeros(ct) for n, ct in zip(call.results, cts)}
        gradients = self._gradient.bind(
            call,
            saved | cotangents,
            spec=linearised.spec,
            implementation=linearised.implementation,
            results=tuple(name for name, a in given.items() if ad.is_undefined_primal(a)),
        )
        return _cotangents(given, gradients)


def differentiate_also(
    kernel: Kernel, results: str, definition: Definition, when: Callable[[Any], bool]
) -> None:
    """Gives more results the tangents of `definition`, if `when(spec)`. Unused, they are free."""
    plain_jvp = kernel.jvp

    @partial(jax.jit, static_argnums=0)
    @partial(jax.checkpoint, static_argnums=0)  # Keeps no more than the operands.
    def tangents(call: Call, args: dict[str, Any], moving: dict[str, Any]) -> dict[str, Any]:
        ordered = Arrays((name, args[name]) for name in call.operands)
        return dict(kernel.jvp_of_definition(call, ordered, Arrays(moving), definition)[1])

    def jvp(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        outs, douts = plain_jvp(call, args, moving)
        if wanted := tuple(name for name in results.split() if name in outs and when(call.spec)):
            douts |= tangents(replace(call, results=wanted), dict(args), dict(moving))
        return outs, douts

    kernel.jvp = jvp


def multilinear(**producers: Kernel) -> None:
    """Declares kernels each other's transposes, so that every order of derivative stays native.

    Each keyword is an array, and the kernel that computes it from all the others: for a
    convolution, `y=`, `x=` and `w=`. Two kernels make a linear map and its transpose.
    """

    def produce(call: Call, name: str, known: Mapping[str, Any]) -> Arrays:
        operands = {other: known[other] for other in producers if other != name}
        return producers[name].bind(call, operands, results=(name,))

    def jvp(name: str, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        terms = [produce(call, name, args | {n: t})[name] for n, t in moving.items()]
        return produce(call, name, args), Arrays({name: reduce(lax.add, terms)})

    def transpose(name: str, cts: Any, *args: Any, call: Call) -> list[Any]:
        given = Arrays(zip(call.operands, args))
        unknown = [n for n, a in given.items() if ad.is_undefined_primal(a)]
        if len(unknown) != 1:
            raise NotImplementedError(f"{producers[name].name} is not linear in {unknown}")
        known = given | {name: ad.instantiate_zeros(cts[0])}
        return _cotangents(given, produce(call, unknown[0], known))

    for name, kernel in producers.items():
        kernel.jvp = partial(jvp, name)
        kernel.transpose = partial(transpose, name)


def _cotangents(given: Arrays, values: Arrays) -> list[Any]:
    return [
        sharded_like(values[name], a.aval) if ad.is_undefined_primal(a) else None
        for name, a in given.items()
    ]
