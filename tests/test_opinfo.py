"""PyTorch's own samples and error inputs, from the installed package, for the ops that we share.

An op with many samples gets a seeded few of them, unless `--every-sample` is given.
"""

import random
import re

import jax
import numpy as np
import pytest

import jaxdnn
from reference import torch
from support import both_ways, cases, implementations, normal
from torch_signatures import SHARED, NotShared

pytestmark = pytest.mark.slow
pytest.importorskip("expecttest")
MOST_SAMPLES = 10
_HAS_CUDNN = (
    "conv",
    "linear",
    "batch_norm",
    "local_response",
    "pool",
    "softmax",
    "relu",
    "sigmoid",
    "tanh",
)

# Calls that PyTorch refuses and jaxdnn takes on purpose, by a part of PyTorch's message.
ALLOWED = (
    "negative padding is not supported",
    "padding='same' is not supported for strided",
    "pad should be at most half",
    "with optional 0 dim batch size",  # No channels.
    "non-batch dimensions to have positive length",
    "invalid max index",
)


@pytest.fixture(scope="module")
def op_db():
    """It takes seconds to import, which collection should not pay."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if op.variant_test_name not in ("with_dtype", "without_cudnn")]


def family(name):
    if "local_response" in name:
        return "local_response_norm"
    shared = any(part in name for part in _HAS_CUDNN)
    return "conv" if shared and not any(s in name for s in ("un", "leaky", "prelu")) else name


def each_op_and_implementation():
    for name in SHARED:
        for i in implementations(family(name.removeprefix("nn.functional."))):
            named, marks = (i, ()) if isinstance(i, str) else (i.values[0], i.marks)
            yield pytest.param(name, named, marks=marks)


class Sample:
    """One call, as a function of its real tensors."""

    def __init__(self, sample):
        self.leaves, self.tree = jax.tree.flatten(((sample.input, *sample.args), sample.kwargs))
        self.real = [i for i, v in enumerate(self.leaves) if torch.is_tensor(v) and v.requires_grad]
        self.arrays = [self.leaves[i].detach().numpy() for i in self.real]
        self.summary = sample.summary()

    def call(self, f, values, convert, **more):
        given = dict(zip(self.real, values))
        fixed = lambda leaf: convert(leaf) if torch.is_tensor(leaf) else leaf
        leaves = [given[i] if i in given else fixed(v) for i, v in enumerate(self.leaves)]
        args, kwargs = jax.tree.unflatten(self.tree, leaves)
        result = f(*args, **kwargs, **more)
        return result if isinstance(result, tuple) else (result,)

    def ours(self, name, implementation, *values):
        to_numpy = lambda leaf: leaf.detach().numpy()
        return self.call(SHARED[name], values, to_numpy, implementation=implementation)


def compare(op, sample, implementation):
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in sample.arrays]
    widen = lambda leaf: leaf.double() if leaf.is_floating_point() else leaf
    want, *indices = sample.call(op.op, tensors, widen)
    cotangent = normal(*want.shape)
    gradients = torch.autograd.grad(
        want, tensors, torch.tensor(cotangent).double(), allow_unused=True
    )
    ours = lambda *values: sample.ours(op.name, implementation, *values)
    step = lambda *a: (*both_ways(lambda *v: ours(*v)[0])(*a), ours(*a[1:])[1:])
    y, got, positions = jax.jit(step)(cotangent, *sample.arrays)
    pairs = [(y, want), *zip(positions, indices, strict=True)]
    # Only the variant "grad" has no repeated index, whose gradient differs on purpose.
    if "unpool" not in op.name or op.variant_test_name == "grad":
        pairs += [(a, b) for a, b in zip(got, gradients) if b is not None]
    for a, b in pairs:
        b = b.detach().numpy()
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        assert a.shape == b.shape, sample.summary
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5 * scale, err_msg=sample.summary)


@cases("name, implementation", list(each_op_and_implementation()))
def test_samples(name, implementation, op_db, request, record_property):
    ran, refusals = 0, set()
    for op in (op for op in op_db if op.name == name):
        samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
        if not request.config.getoption("--every-sample"):
            samples = random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES))
        for sample in samples:
            try:
                compare(op, Sample(sample), implementation)
                ran += 1
            except NotShared:
                continue
            except jaxdnn.Unsupported as error:
                refusals.add(str(error))
    record_property("samples", ran)
    assert ran or (refusals and implementation == "cudnn")


def test_error_inputs(op_db, record_property):
    accepted, refused = [], 0
    for op in (op for op in op_db if op.name in SHARED and op.error_inputs_func):
        for error in op.error_inputs("cpu"):
            sample = Sample(error.sample_input)
            try:
                jax.eval_shape(lambda s=sample, name=op.name: s.ours(name, None, *s.arrays))
            except NotShared:
                continue
            except (ValueError, TypeError) as refusal:
                assert re.match(r"\w+: ", str(refusal)), "the message must name the op"
                refused += 1
                continue
            if not any(part in error.error_regex for part in ALLOWED):
                accepted.append((error.error_regex, sample.summary))
    record_property("refused", refused)
    assert refused and not accepted
