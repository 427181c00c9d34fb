"""Explicit meshes, where types show how every array is sharded.

An op labels the axes of its arrays, as an einsum does. Axes with one label are sharded alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxdnn._core.call import Call
from jaxdnn._core.sections import array_of

if TYPE_CHECKING:
    from jaxdnn._core.op import Op

# `labels(spec, name, ndim)` labels the last `ndim` axes of an array: those after the batch.
# `None` ties an axis to no other.
Labels = Callable[[Any, str, int], Sequence[Hashable]]
MeshAxes = tuple[Hashable, ...]


def from_the_end(spec: Any, name: str, ndim: int) -> Sequence[Hashable]:
    """The labels of arrays that broadcast to each other."""
    return range(-ndim, 0)


def mesh_axes(aval: Any) -> list[MeshAxes]:
    """For each axis of an array, those of the mesh that cut it."""
    entries = (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]
    return [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]


def count(mesh: Any, names: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in names)


def leading_axes(op: Op, call: Call, operands: Mapping[str, Any]) -> list[MeshAxes]:
    """The sharding of the instance and batch axes, which the batched operands share."""
    shared: list[MeshAxes] = [()] * (len(call.instances) + call.batch_ndim)
    for aval in (aval for name, aval in operands.items() if op.is_batched(call, name)):
        for axis, names in enumerate(mesh_axes(aval)[: len(shared)]):
            if not shared[axis] and set(names).isdisjoint(sum(shared, ())):
                shared[axis] = names
    return shared


def labelled(op: Op, call: Call, name: str, aval: Any) -> list[tuple[Hashable, int, MeshAxes]]:
    """The label, size and sharding of each axis after the batch."""
    first = op.leading_ndim(call, name)
    labels = op.labels(call.spec, array_of(name), aval.ndim - first)
    return list(zip(labels, aval.shape[first:], mesh_axes(aval)[first:]))


def sharded_result(
    op: Op, call: Call, mesh: Any, operands: Mapping[str, Any], name: str, aval: Any
) -> Any:
    """A result's type. Each axis is sharded like an operand's with its label, where it can be.

    A mesh axis cuts only one. The batched operands come first, and then the later axes.
    """
    leading, own = leading_axes(op, call, operands), labelled(op, call, name, aval)
    cuts = [
        (not op.is_batched(call, operand), -place, names)
        for operand, source in operands.items()
        for label, _, names in labelled(op, call, operand, source)
        for place, (other, size, _) in enumerate(own)
        if names and other == label is not None and size % count(mesh, names) == 0
    ]
    spec: list[MeshAxes] = [()] * len(own)
    for _, back, names in sorted(cuts, key=lambda cut: cut[:2]):
        if not spec[-back] and set(names).isdisjoint(sum([*leading, *spec], ())):
            spec[-back] = names
    whole = as_spec([*leading[: op.leading_ndim(call, name)], *spec])
    return aval.update(sharding=jax.NamedSharding(mesh, whole))


def as_spec(axes: Sequence[MeshAxes]) -> jax.P:
    return jax.P(*(names or None for names in axes))


def beyond_the_batch(op: Op, call: Call, operands: Mapping[str, Any]) -> list[str]:
    """The operands that a kernel could take only by gathering more than XLA would.

    A weight that is cut by the batch's own mesh axes, as in FSDP, is gathered either way.
    """
    of_batch = set(sum(leading_axes(op, call, operands), ()))
    return [
        name
        for name, aval in operands.items()
        for _, _, names in labelled(op, call, name, aval)
        if count(aval.sharding.mesh, names) > 1
        and (op.is_batched(call, name) or not of_batch.issuperset(names))
    ]
