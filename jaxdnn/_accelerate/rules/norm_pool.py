"""A large norm dissolves into the max pool after it, so its own result is never written."""

from jax import Array, lax

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.conv_norm import joins_its_convolution
from jaxdnn._accelerate.rules.dissolving import Dissolved
from jaxdnn._accelerate.rules.emitted_moments import emitter_of
from jaxdnn._accelerate.rules.moments import moments_of, outgrows_the_chip, pooled, training_norm
from jaxdnn._core.call import Arrays
from jaxdnn._fusion.chain import Chain
from jaxdnn._ops.epilogue import EPILOGUE, EpilogueSpec
from jaxdnn._ops.pool.before_norm import POOL_BEFORE_NORM, BeforeNormSpec

_RISING = ("relu", "clipped_relu", "sigmoid", "tanh", "leaky_relu")


def _never_falls(chain: Chain) -> bool:
    rises = lambda e: e.op in _RISING and all(float(p.label) >= 0 for p in e.args[1:])
    return all(step.kind == "activation" and rises(step.value) for step in chain)


def _norm_before(pool: Node, graph: Graph) -> Dissolved:
    call, (y,) = pool.params["call"], pool.args
    norm = training_norm(y, graph)
    require(y is norm.result and graph.readers[y] == {pool} and not norm.call.spec.epilogue.batched)
    require(outgrows_the_chip(y) and not joins_its_convolution(y, graph))
    require(call.batch_ndim == 1 and not (call.implementation or call.instances))
    emitter_of(norm.operands["x"], bool(norm.call.spec.groups), graph)
    return Dissolved(norm, ())


def norm_max_pool(root: Node, graph: Graph) -> Match:
    require(root.op == "jaxdnn_max_pool")
    dissolved, pool = _norm_before(root, graph), root.params["call"]
    norm, spec = dissolved.norm, dissolved.norm.call.spec
    require(_never_falls(spec.epilogue) and pool.spec.by_tap and not pool.spec.keeps_input)
    require(2 * root.size <= norm.value.size)
    z, by_sample = norm.operands["x"], bool(spec.groups)

    def before_norm(z: Array, known: list[Array], *scale: Array) -> Arrays:
        small = dict(zip(("known_mean", "known_var", "scale"), lax.stop_gradient([*known, *scale])))
        operands = POOL_BEFORE_NORM.varying_alike(dict(x=z, **small))
        own = BeforeNormSpec(pool, by_sample)
        return POOL_BEFORE_NORM.bind(pool, operands, spec=own, results=("y", "mean", "var"))

    def normalised(out: Arrays, operands: dict[str, Array]) -> Array:
        own = EpilogueSpec(dissolved.chain, tuple(operands), spatial=len(pool.spec.axes))
        return EPILOGUE.bind(pool, EPILOGUE.varying_alike(dict(x=out.y, **operands)), spec=own).y

    scale = [norm.operands["scale"]] if "scale" in norm.operands else []
    known = moments_of(z, by_sample, False, graph)
    first = Node("joined", [z, known, *scale], run=before_norm, origin=root)
    statistics = Node("joined", [first], run=lambda out: pooled(spec, [out.mean, out.var]))
    recipe = Node("joined", [first, dissolved.operands(statistics)], run=normalised, origin=root)
    return Match(recipe, {norm.node, norm.result}, dissolved.other_results(statistics))
