"""Which implementation runs. Lowering for `cuda` needs no GPU, so CI covers those rules too."""

import threading
from functools import partial

import jax
import pytest

import jaxdnn
from layers import block, grad, inputs, scan
from support import cases, normal, python, targets, with_gradients

on_gpu = partial(targets, platform="cuda")
CONVS = {"implicit_gemm", "implicit_gemm_dx", "implicit_gemm_dw"}


def test_a_training_step_runs_kernels_in_both_passes():
    own = {"norm", "norm_grad", "max_pool", "max_pool_grad"}
    assert targets(grad(block), *inputs(), platform="cpu") == own | {"conv", "conv_dx", "conv_dw"}
    assert on_gpu(grad(block), *(a.astype("bfloat16") for a in inputs())) == own | CONVS
    assert targets(grad(block), *inputs(), platform="tpu") == set()


def test_a_gradient_that_nobody_asked_for_is_not_computed():
    x, w, *_ = (a.astype("bfloat16") for a in inputs())
    assert on_gpu(jax.grad(lambda w: jaxdnn.conv(x, w).sum()), w) == {"implicit_gemm_dw"}
    assert on_gpu(jax.grad(lambda x: jaxdnn.conv(x, w).sum()), x) == {"implicit_gemm_dx"}


def test_per_example_weight_gradients_are_one_launch():
    x, w, *_ = inputs()
    each = jax.vmap(jax.grad(lambda w, x: jaxdnn.conv(x, w).sum()), (None, 0))
    text = jax.jit(each).trace(w, x).lower(lowering_platforms=("cuda",)).as_text()
    (line,) = [line for line in text.splitlines() if "@jaxdnn_" in line]
    assert "feature_groups = dense<8>" in line and "instance_axes = dense<0>" in line


def test_depthwise_runs_on_our_kernels_with_one_pass_for_the_epilogue():
    f = with_gradients(partial(jaxdnn.conv, groups=16, activation="relu"))
    found = on_gpu(f, normal(2, 8, 8, 16), normal(3, 3, 1, 16), normal(16))
    assert found == {"depthwise", "depthwise_dx", "depthwise_dw", "elementwise"}


def test_explain_lists_each_call_and_runs_nothing():
    def step(x, w, name):
        h = jaxdnn.conv(x, w, stride=2, activation=name)
        return jaxdnn.batch_norm(h, training=True, where=h > 0)[0], name

    x = jax.ShapeDtypeStruct((4, 20, 20, 3), "bfloat16")
    report = jaxdnn.explain(step, x, normal(7, 7, 3, 8), "relu", platform="cuda")
    conv, norm = report.rows
    assert (conv.op, conv.implementation, conv.fused) == ("conv", "native", ("relu",))
    assert "implicit GEMM" in conv.reason and conv.shapes == "bf16[4,20,20,3] -> bf16[4,7,7,8]"
    assert (norm.op, norm.implementation) == ("batch_norm", "xla") and "where" in norm.reason
    assert "implicit GEMM" in str(report) and report._repr_html_().count("<tr>") == 3


def test_explain_sees_the_backward_pass_and_inside_control_flow():
    ops = [row.op for row in jaxdnn.explain(grad(scan(block)), *inputs()).rows]
    assert ops[:5] == ["conv", "batch_norm", "max_pool", "max_pool_grad", "batch_norm_grad"]


def test_a_named_implementation_raises_when_it_is_lowered():
    f = lambda x: jaxdnn.batch_norm(x, training=True, where=x > 0, implementation="native")
    x = normal(4, 8)
    traced = jax.jit(f).trace(x)
    for run in (traced.lower, partial(f, x)):
        with pytest.raises(jaxdnn.Unsupported, match=r"batch_norm.*'native'.*where"):
            run()
    with pytest.raises(NotImplementedError, match="no such kernel for cpu"):
        targets(partial(jaxdnn.softmax, implementation="cudnn"), x, platform="cpu")


def test_a_preference_falls_back_and_is_part_of_the_cache_key():
    f = jax.jit(block)
    for _ in range(2):
        assert on_gpu(f, *inputs()) == {"cudnn_conv", "norm", "max_pool"}
        with jaxdnn.config(implementation="xla"), jaxdnn.config(autotune=False):
            assert on_gpu(f, *inputs()) == set()
        with jaxdnn.config(implementation="native"):
            assert on_gpu(f, *inputs()) == {"conv", "norm", "max_pool"}
        with jaxdnn.config(implementation="cudnn"):
            assert "cudnn_batch_norm" in on_gpu(f, *inputs())
            assert targets(f, *inputs(), platform="cpu") == {"conv", "norm", "max_pool"}


@cases("wrap", [lambda f: f, jax.jit, jax.checkpoint, scan])
@cases("forward, backward", [("xla", None), (None, "xla")])
def test_the_backward_pass_keeps_the_settings_of_the_forward(wrap, forward, backward):
    def step(*args):
        with jaxdnn.config(implementation=forward):
            y, pull_back = jax.vjp(wrap(block), *args)
        with jaxdnn.config(implementation=backward):
            return pull_back(y)

    assert ("norm_grad" in targets(step, *inputs())) == (forward is None)


def test_settings_are_local_to_a_thread():
    found = []
    with jaxdnn.config(implementation="xla"):
        thread = threading.Thread(target=lambda: found.append(targets(block, *inputs())))
        thread.start()
        thread.join()
    assert "norm" in found[0]


@cases(
    "value, output", [("xla", "xla"), ("fast", "JAXDNN_IMPLEMENTATION: implementation is 'fast'")]
)
def test_the_environment_gives_the_defaults(value, output):
    code = (
        "import jaxdnn, numpy;"
        "print(jaxdnn.explain(jaxdnn.max_pool, numpy.ones((4, 4)), (2,)).rows[0].implementation)"
    )
    env = {"JAXDNN_IMPLEMENTATION": value, "JAX_PLATFORMS": "cpu"}
    run = python("-c", code, env=env, status=int(value == "fast"))
    assert output in (run.stdout or run.stderr)


def test_matmul_precision_reaches_the_definition_and_cudnn():
    def lowered(precision, platform):
        conv = partial(jaxdnn.conv, implementation="cudnn" if platform == "cuda" else None)
        f = jax.default_matmul_precision(precision)(with_gradients(conv))
        return jax.jit(f).trace(*inputs()[:2]).lower(lowering_platforms=(platform,)).as_text()

    assert lowered("highest", "tpu").count("precision HIGHEST") >= 6
    assert "HIGHEST" not in lowered("default", "tpu")
    assert lowered("highest", "cuda").count("full_precision = dense<1>") == 3
    assert lowered("tensorfloat32", "cuda").count("full_precision = dense<0>") == 3
