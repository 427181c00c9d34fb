"""A dissolved norm is its statistics, a little arithmetic on those, and an affine map."""

from collections.abc import Collection
from typing import Any

from jax import Array, lax

from jaxdnn._accelerate.graph.nodes import Node
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._fusion.chain import Chain, unused
from jaxdnn._fusion.expression import Z, channel, sample


class Dissolved:
    """`chain` leads from the norm's input to its result. Its operands' names are not `taken`."""

    def __init__(self, norm: Producer, taken: Collection[str]) -> None:
        self.norm, spec = norm, norm.call.spec
        ending, self._names = spec.epilogue.apart_from(taken)
        self._gain, self._offset = (
            unused(n, [*taken, *ending.operands]) for n in ("gain", "offset")
        )
        leaf = sample if spec.groups else channel
        self.chain = Chain.of(Z * leaf(self._gain), Z + leaf(self._offset)) + ending

    def operands(self, statistics: Node) -> Node:
        """A recipe for those of the chain, from one for the mean and the variance."""
        own = {name: node for name, node in self.norm.operands.items() if name != "x"}

        def run(pair: tuple[Array, Array], *values: Array) -> dict[str, Array]:
            (mean, var), given = pair, dict(zip(own, values))
            gain = lax.rsqrt(var + self.norm.call.spec.eps) * given.get("scale", 1)
            operands = {self._gain: gain, self._offset: given.get("bias", 0) - mean * gain}
            return operands | {new: given[old] for old, new in self._names.items()}

        return Node("joined", [statistics, *own.values()], run=run)

    def other_results(self, statistics: Node) -> dict[Node, Node]:
        """Recipes for what the model's running averages read."""
        call = self.norm.call

        def run(pair: tuple[Array, Array]) -> list[Any]:
            known = dict(
                zip(("mean", "var"), pair if call.spec.tracked else lax.stop_gradient(pair))
            )
            return [known.get(name) for name in call.results]

        return self.norm.other_results(Node("joined", [statistics], run=run))
