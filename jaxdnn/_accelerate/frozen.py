"""Finds the arrays of `(x + offset - mean) * scale / sqrt(var + eps) + bias`, a frozen norm."""

from jaxdnn._accelerate import polynomial as poly
from jaxdnn._accelerate.expansion import keeps_precision
from jaxdnn._accelerate.graph import LONGEST_CHAIN, Node, only_moves, require
from jaxdnn._accelerate.polynomial import Polynomial


def _source(node: Node) -> Node:
    """The earliest value with the same elements, in the same order and on one long axis."""
    for _ in range(LONGEST_CHAIN):
        if not (node.args and node.size in node.args[0].shape):
            break
        if not (only_moves(node) or keeps_precision(node, node.args[0].dtype)):
            break
        node = node.args[0]
    return node


def _factors(node: Node, power: float, channels: int, depth: int = 3) -> list[tuple[Node, float]]:
    require(node.size == channels and channels in node.shape)
    bare = _source(node)
    if depth and bare.op in ("mul", "div") and all(arg.size == channels for arg in bare.args):
        powers = power, power if bare.op == "mul" else -power
        return [
            f for arg, p in zip(bare.args, powers) for f in _factors(arg, p, channels, depth - 1)
        ]
    return [(bare, power)]


def frozen_norm(
    gain: Polynomial, shift: Polynomial, channels: int
) -> tuple[dict[str, Node], float]:
    """The arrays by name, and eps, of the norm that is `x * gain + shift`."""
    require(list(gain.values()) == [1])
    found, eps, (product,) = {}, 0.0, gain
    for node, power in (f for atom in product for f in _factors(atom.over, atom.power, channels)):
        if (node.op, power) in (("rsqrt", 1), ("sqrt", -1)) and "var" not in found:
            found["var"] = total = _source(node.args[0])
            if total.op == "add" and total.args[1].scalar is not None:
                found["var"], eps = total.args[0], total.args[1].scalar
        else:
            require(power == 1 and "scale" not in found)
            found["scale"] = node
    for term, factor in shift.items():
        for atom in (atom for atom in term if atom.power == 1):
            if {term: factor} == poly.of(atom):
                found["bias"] = atom.over
            elif {term: -factor} == poly.mul(gain, poly.of(atom)):
                found["mean"] = atom.over
            elif {term: factor} == poly.mul(gain, poly.of(atom)):
                found["offset"] = atom.over
    require("var" in found and len(shift) == len(found.keys() & {"bias", "mean", "offset"}))
    require(all(node.size == channels for node in found.values()))
    return found, eps
