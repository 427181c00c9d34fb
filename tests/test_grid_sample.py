import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdnn
from reference import F, check, in_layout, through_first
from support import (
    DTYPES,
    LAYOUTS,
    assert_close,
    both_ways,
    cases,
    each_implementation,
    normal,
    targets,
    wide,
    with_gradients,
)

each = each_implementation("grid_sample")
MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
PADDINGS = ["zeros", "border", "reflection"]


def in_torch(method="linear", padding_mode="zeros", align_corners=False):
    return lambda x, grid: F.grid_sample(x, grid, MODES[method], padding_mode, align_corners)


def check_sample(implementation, x, grid, layout=LAYOUTS[0], **options):
    ours = partial(jaxdnn.grid_sample, layout=layout, implementation=implementation, **options)
    check(ours, through_first(layout, in_torch(**options)), in_layout(layout, x), grid)


def random_grid(*shape, dtype="float32"):
    """Many points are inside, and some are several reflections away."""
    return np.sinh(normal(*shape, len(shape) - 1, dtype="float64")).astype(dtype)


def option_sets(**values):
    return [dict(zip(values, each)) for each in itertools.product(*values.values())]


EVERY = option_sets(method=MODES, padding_mode=PADDINGS, align_corners=[False, True])
# The definition takes a second to compile, so it gets each method with each padding only once.
HALF = [o for i, o in enumerate(EVERY) if i % 4 in (0, 3)]
each_option = cases(
    "implementation, options",
    [("native", o) for o in EVERY] + [("xla", o) for o in HALF],
    ids=lambda v: v if isinstance(v, str) else "-".join(map(str, v.values())),
)


@each_option
def test_methods_and_padding(implementation, options):
    """The lattice's points are exact, and many lie on a pixel, a mirror, or between two pixels."""
    steps = np.arange(-28, 29, dtype="float32") / 8
    grid = np.stack([random_grid(1, 57, 57)[0], np.stack(np.meshgrid(steps, steps), -1)])
    layout = LAYOUTS[options["padding_mode"] == "border"]
    check_sample(implementation, normal(2, 3, 5, 8), grid, layout, **options)
    if implementation == "native":
        check_sample(implementation, normal(2, 2, 1, 2), grid, LAYOUTS[1], **options)


@each
@cases(
    "method, padding_mode, layout",
    [
        ("nearest", "border", LAYOUTS[1]),
        ("linear", "zeros", LAYOUTS[0]),
        ("linear", "reflection", LAYOUTS[1]),
    ],
)
def test_volumes(implementation, method, padding_mode, layout):
    x, grid = normal(2, 3, 4, 5, 7), random_grid(2, 3, 9, 11)
    check_sample(implementation, x, grid, layout, method=method, padding_mode=padding_mode)


@cases("implementation, dtype", [*(("native", dtype) for dtype in DTYPES), ("xla", "bfloat16")])
def test_types(implementation, dtype):
    """The image is too wide for positions in half precision."""
    x = normal(2, 7, 3, 61, dtype=dtype)
    check_sample(implementation, x, random_grid(2, 9, 7, dtype=dtype), method="cubic")
    check_sample(implementation, x, random_grid(2, 9, 7, dtype=wide(dtype)), LAYOUTS[1])


@cases("layout", LAYOUTS)
@cases("channels", [1, 87])
def test_channels_that_threads_share(layout, channels):
    check_sample("native", normal(1, channels, 9, 8), random_grid(1, 31, 29), layout)


@cases(
    "implementation, method, padding_mode",
    [*itertools.product(["native"], MODES, PADDINGS), *zip(["xla"] * 3, MODES, PADDINGS)],
)
def test_wild_coordinates(implementation, method, padding_mode):
    """A finite one acts as a tame twin does. A lost point gives NaN, and nothing to dx."""
    wild = np.float32([3e38, -3e38, 2**31, -(2**33), np.inf, -np.inf, np.nan])
    is_mirrored = padding_mode == "reflection"
    tame = np.zeros(7, "float32") if is_mirrored else np.float32([9, -9] * 3 + [0])
    lost = np.tile(~np.isfinite(wild) if is_mirrored else np.isnan(wild), (1, 2, 1))[..., None]
    along = lambda v: np.stack([v, np.full_like(v, 0.3)], -1)
    grid = lambda v: np.stack([along(v), along(v)[:, ::-1]])[None]
    x, dy = normal(1, 5, 7, 3), normal(1, 2, 7, 3)
    options = dict(method=method, padding_mode=padding_mode, implementation=implementation)
    step = jax.jit(both_ways(partial(jaxdnn.grid_sample, **options)))
    y, (dx, dgrid) = step(dy * ~lost, x, grid(tame))
    dgrid = dgrid if method == "nearest" else np.where(lost, np.nan, dgrid)
    assert_close(step(dy, x, grid(wild)), (np.where(lost, np.nan, y), (dx, dgrid)))


@cases("implementation, layout", [("xla", LAYOUTS[0]), *(("native", name) for name in LAYOUTS)])
def test_a_tap_outside_reads_no_pixel(implementation, layout):
    x = in_layout(layout, np.full((1, 2, 3, 3), np.inf, "float32"))
    f = partial(jaxdnn.grid_sample, layout=layout, implementation=implementation)
    results = jax.jit(with_gradients(f))(x, np.float32([[[[3, 0], [0, -3]]]]))
    assert not any(a.any() for a in jax.tree.leaves(results))


X, GRID = normal(4, 5, 6, 3), random_grid(4, 3, 7)
STEP = jax.jit(with_gradients(jaxdnn.grid_sample))


def test_batch_axes_and_vmap():
    want = STEP(X, GRID)
    for change in (lambda a: a[1], lambda a: a.reshape(2, 2, *a.shape[1:]), lambda a: a[:0]):
        assert_close(STEP(change(X), change(GRID)), jax.tree.map(change, want))
    for axes in [(0, 0), (0, None), (None, 0)]:
        given = [a if axis == 0 else a[0] for a, axis in zip((X, GRID), axes)]
        whole = [np.broadcast_to(a, full.shape) for a, full in zip(given, (X, GRID))]
        assert_close(jax.jit(jax.vmap(STEP, axes))(*given), STEP(*whole))


@cases("deterministic", [False, True])
def test_no_channels_and_no_points(deterministic):
    with jaxdnn.config(deterministic=deterministic):
        for x, grid in [(X[..., :0], GRID), (X, GRID[:, :0])]:
            y, (dx, dgrid) = STEP(x, grid)
            assert y.shape == grid.shape[:-1] + x.shape[-1:]
            assert_close((dx, dgrid), (0 * x, 0 * grid))


@cases("wanted", [0, 1])
def test_one_gradient_alone(wanted):
    loss = lambda *a: jnp.sin(jaxdnn.grid_sample(*a, implementation="native")).sum()
    both = jax.jit(jax.grad(loss, (0, 1)))(X, GRID)
    assert_close(jax.jit(jax.grad(jax.checkpoint(loss), wanted))(X, GRID), both[wanted])


@cases("method, deterministic", [("cubic", False), ("linear", True)])
def test_forward_mode_and_second_derivatives_match_finite_differences(method, deterministic):
    f = jax.jit(with_gradients(partial(jaxdnn.grid_sample, method=method)))
    with jax.enable_x64(), jaxdnn.config(deterministic=deterministic):
        args = [X[:1].astype("float64"), GRID[:1, :1, :2].astype("float64") / 4]
        moved = lambda step: f(*(a + step * np.cos(a) for a in args))
        want = jax.tree.map(lambda a, b: (a - b) / 2e-7, moved(1e-7), moved(-1e-7))
        assert_close(jax.jit(partial(jax.jvp, f))(args, [*map(np.cos, args)])[1], want, 1e-6)


def test_it_is_linear_in_x():
    f, dy = lambda x: jaxdnn.grid_sample(x, GRID), normal(4, 3, 7, 3)
    assert_close(jax.jit(jax.linear_transpose(f, X))(dy), jax.jit(both_ways(f))(dy, X)[1])


@each
@cases("how", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_is_not_gathered(implementation, how):
    step = with_gradients(partial(jaxdnn.grid_sample, implementation=implementation))
    kind = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))
    args = jax.device_put((X, GRID), jax.NamedSharding(mesh, jax.P("i")))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    compiled = jax.jit(mapped if how == "shard_map" else step).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*args), STEP(X, GRID))


def test_an_exported_program_takes_any_batch():
    exported = jax.export.export(STEP)(*jax.export.symbolic_args_specs((X, GRID), "n, ..."))
    assert_close(exported.call(X, GRID), STEP(X, GRID))


def test_the_ordered_sum_of_a_deterministic_gradient():
    with jaxdnn.config(deterministic=True):
        check_sample("xla", normal(2, 3, 3, 4), random_grid(2, 3, 5), LAYOUTS[1])


def test_a_gpu_adds_nothing_by_atomics_where_bits_must_repeat():
    def sorts(**options):
        step = jax.jit(with_gradients(partial(jaxdnn.grid_sample, **options)))
        return "stablehlo.sort" in step.trace(X, GRID).lower(lowering_platforms=("cuda",)).as_text()

    assert not sorts()
    with jaxdnn.config(deterministic=True, implementation="native"):
        assert sorts()
        with pytest.raises(jaxdnn.Unsupported, match="atomics"):
            sorts(implementation="native")


@cases("platform", ["cpu", "cuda"])
def test_the_kernels_are_the_default(platform):
    step = with_gradients(jaxdnn.grid_sample)
    assert targets(step, X, GRID, platform=platform) == {"grid_sample", "grid_sample_grad"}


@cases(
    "message, x, grid, options",
    [
        (r"grid has shape \(4, 3, 7, 1\).*width, 2\)", X, GRID[..., :1], {}),
        (r"grid has shape \(7, 2\)", X, GRID[0, 0], {}),
        (r"grid has shape \(\)", X, 0.5, {}),
        (r"x has shape \(4, 5, 6, 3\).*batch axes \(1,\)", X, GRID[:1], {}),
        (r"x has shape \(4, 5, 6, 3\).*3 spatial axes", X, normal(4, 2, 2, 2, 3), {}),
        (r"x has shape \(4, 5, 6, 0\).*not empty", X[..., :0], GRID, dict(layout=LAYOUTS[1])),
        ("method is 'bicubic'.*3-d", X, normal(2, 2, 2, 3), dict(method="bicubic")),
        ("method is 'area'.*'nearest'", X, GRID, dict(method="area")),
        ("padding_mode is 'reflect'.*'reflection'", X, GRID, dict(padding_mode="reflect")),
        ("layout is 'NCHW'", X, GRID, dict(layout="NCHW")),
        ("align_corners is None", X, GRID, dict(align_corners=None)),
        ("grid has type int32", X, GRID.astype("int32"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(message, x, grid, options):
    error = TypeError if message.startswith(("align_corners", "grid has type")) else ValueError
    with pytest.raises(error, match=f"grid_sample: {message}"):
        jaxdnn.grid_sample(x, grid, **options)
