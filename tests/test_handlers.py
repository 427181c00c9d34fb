"""A malformed direct call of an FFI target returns an error.

Real calls are recorded, and damaged one part at a time. Some damage leaves a valid call, which must
then stay inside its buffers: `make test-sanitized` checks that.
"""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import every_kernel
from jaxdnn._core import library
from support import cases, has_wgmma


@functools.cache
def recorded(platform):
    """The call with the most buffers of each target, and its operands."""
    kinds = [("native", "float32")]
    if platform == "gpu":
        kinds += [("native", "bfloat16"), ("cudnn", "float32")]
    found = every_kernel.custom_calls(platform, *kinds)
    found.sort(key=lambda pair: len(pair[0].operands + pair[0].results))
    return {c.target: (c, [np.zeros(a.shape, a.dtype) for a in types]) for c, types in found}


def error_of(platform, call, operands):
    call = replace(call, aliases=(), layouts=())
    try:
        jax.block_until_ready(jax.jit(call)(*jax.device_put(operands, jax.devices(platform)[0])))
    except jax.errors.JaxRuntimeError as error:
        assert call.target in str(error) and "ILLEGAL" not in str(error).upper()
        return str(error)


def with_each_buffer(change, call, operands):
    """`change` takes a shape and a type, and returns others."""
    for i, (name, a) in enumerate(zip(call.operands, operands)):
        yield name, call, [*operands[:i], np.zeros(*change(a.shape, a.dtype)), *operands[i + 1 :]]
    for i, (name, *like) in enumerate(call.results):
        results = (*call.results[:i], (name, *change(*like)), *call.results[i + 1 :])
        yield name, replace(call, results=results), operands


@cases("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_native_targets_refuse_a_buffer_of_another_type_or_size(platform):
    targets = every_kernel.reachable(has_wgmma()) if platform == "gpu" else library._cpu.targets
    assert set(recorded(platform)) == set(targets)
    smaller = lambda shape, dtype: (() if np.prod(shape) > 1 else (0,), dtype)
    changes = [lambda shape, _: (shape, np.dtype("int16")), smaller]
    accepted = []
    for call, operands in recorded(platform).values():
        assert error_of(platform, call, operands) is None
        for name, *damaged in (d for f in changes for d in with_each_buffer(f, call, operands)):
            accepted += [] if error_of(platform, *damaged) else [(call.target, name)]
    assert not accepted


@cases("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_native_targets_write_all_of_a_poisoned_result(platform):
    """Each result gets the memory of one more operand, which the target knows nothing of."""
    for call, operands in recorded(platform).values():
        if "cudnn" in call.target:
            continue
        fresh = [r for r in call.results if r[0] not in dict(call.aliases).values()]
        poisons = tuple((f"poison_{name}", name) for name, *_ in fresh)
        names = call.operands + tuple(dict(poisons))
        call = replace(call, operands=names, aliases=call.aliases + poisons, layouts=())
        results = []
        for value in (0, 77):
            arrays = operands + [np.full(shape, value, dtype) for _, shape, dtype in fresh]
            out = jax.jit(call)(*jax.device_put(arrays, jax.devices(platform)[0]))
            results.append({name: np.asarray(a).tobytes() for name, a in out.items()})
        assert results[0] == results[1], call.target


@cases("target", library._cpu.targets)
@pytest.mark.slow
def test_native_targets_survive_other_damage(target):
    call, operands = recorded("cpu")[target]
    damaged = [(replace(call, workspace=min(call.workspace, 1)), operands)]
    for change in (lambda s: (*s[:-1], 1), lambda s: tuple(-(-n // 2) for n in s)):
        each = with_each_buffer(lambda s, dtype, f=change: (f(s), dtype), call, operands)
        damaged += [rest for _, *rest in each]
    for i in range(len(operands)):
        rest = lambda items, i=i: (*items[:i], *items[i + 1 :])
        damaged += [(replace(call, operands=rest(call.operands)), rest(operands))] * (
            len(operands) > 1
        )
    for i in range(len(call.results) * (len(call.results) > 1)):
        damaged.append((replace(call, results=call.results[:i] + call.results[i + 1 :]), operands))
    for i, (name, integers, _) in enumerate(call.attributes):
        others = call.attributes[:i] + call.attributes[i + 1 :]
        wild = [((name, (v,) * len(integers), 0.0),) for v in (0, -3, 2**31, 2**62) if integers]
        damaged += [(replace(call, attributes=others + new), operands) for new in [(), *wild]]
    # Arrays of indices that point far outside.
    far = lambda a, v: (
        np.full_like(a, v) if a.dtype == np.int32 else a + 200 * (a.dtype == np.uint8)
    )
    damaged += [
        (call, [far(a, v).astype(a.dtype) for a in operands]) for v in (-(2**31), 2**31 - 1)
    ]
    assert any([error_of("cpu", *each) for each in damaged])
    assert error_of("cpu", call, operands) is None


def test_a_call_that_jaxdnn_did_not_frame():
    x = jax.device_put(np.ones((2, 3), "float32"), jax.devices("cpu")[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="jaxdnn"):
        jax.ffi.ffi_call("jaxdnn_softmax", x)(x).block_until_ready()
