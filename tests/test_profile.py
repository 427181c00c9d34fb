import time

import jax
import jax.numpy as jnp
import pytest

import jaxdnn
from jaxdnn._tools.timeline import Span, seconds_by_instruction
from layers import block, grad, inputs, scan
from support import normal


def test_the_rows_are_those_of_explain_with_times():
    step = grad(scan(block))
    report = jaxdnn.profile(step, *inputs())
    described = lambda rows: [(row.op, row.implementation, row.reason) for row in rows]
    assert described(report.rows) == described(jaxdnn.explain(step, *inputs()).rows)
    assert all(row.seconds > 0 for row in report.rows) and report.outside_seconds > 0
    assert "batch_norm_grad" in str(report) and "outside jaxdnn" in report._repr_html_()


def test_time_goes_to_the_call_that_took_it():
    def f(large, small, w, matrix):
        pools = [jaxdnn.max_pool(x, (3, 3), stride=1) for x in (small, large)]
        return pools, jaxdnn.conv(large, w), matrix @ matrix

    n = 128 if jax.default_backend() == "gpu" else 4
    shapes = (n, 64, 64, 64), (1, 4, 4, 64), (3, 3, 64, 32), (512, 512)
    args = jax.device_put([normal(*shape) for shape in shapes])
    report = jaxdnn.profile(f, *args)
    small, large, conv = report.rows
    assert large.seconds > 10 * small.seconds and report.outside_seconds > 2 * small.seconds
    assert large.bytes == 4 * n * 64 * (64**2 + 62**2)
    assert conv.flops == 2 * n * 62**2 * 32 * 9 * 64
    assert conv.flop_rate == conv.flops / conv.seconds

    # Other tests share the machine, so these bounds catch only a wrong unit.
    jax.block_until_ready((run := jax.jit(f))(*args))
    start = time.perf_counter()
    jax.block_until_ready(run(*args))
    assert 0.003 < report.seconds / (time.perf_counter() - start) < 30
    assert 0.003 < large.bandwidth / report.peak_bandwidth < 30
    assert 0.003 < conv.flop_rate / report.peak_flop_rate < 30


def test_time_that_instructions_share_is_split():
    spans = [Span(0, 4, "", "a"), Span(2, 6, "", "b"), Span(7, 8, "", "a"), Span(7, 7, "", "c")]
    assert seconds_by_instruction(spans) == {"a": 4, "b": 3, "c": 0}


def test_the_plot_has_a_bar_for_each_op_and_a_dot_for_each_call(tmp_path):
    figure = jaxdnn.profile(block, *inputs()).plot()
    bars, roofline = figure.axes
    assert len(bars.patches) == 4 and len(roofline.collections[0].get_offsets()) == 3
    figure.savefig(tmp_path / "profile.png")


def test_a_function_without_ops_and_with_other_arguments():
    report = jaxdnn.profile(lambda x, unused, name: jnp.sin(x), normal(999), normal(3), name="a")
    assert not report.rows and report.seconds == report.outside_seconds > 0
    assert report.plot().axes


def test_shapes_alone_cannot_be_run():
    with pytest.raises(TypeError, match=r"profile.*ShapeDtypeStruct"):
        jaxdnn.profile(jaxdnn.softmax, jax.ShapeDtypeStruct((3,), "float32"))


def test_ops_are_named_for_jaxs_profiler():
    text = jax.jit(grad(block)).lower(*inputs()).compile().as_text()
    assert "/jaxdnn.max_pool/" in text and "/jaxdnn.batch_norm_grad/" in text
