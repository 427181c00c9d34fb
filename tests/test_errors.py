"""A bad argument is an error at trace time, which names the op, the argument and what was given."""

import jax
import numpy as np
import pytest

import jaxdnn as jd
from support import cases, normal

X, W, C = normal(2, 6, 6, 4), normal(3, 3, 4, 8), normal(4)
LABELS = np.zeros((2, 6, 6), int)

VALUE_ERRORS = {
    r"conv: implementation is 'fast'.*native": lambda: jd.conv(X, W, implementation="fast"),
    r"conv: layout is 'NHWC'.*channels_last": lambda: jd.conv(X, W, layout="NHWC"),
    r"conv: w has shape \(4, 8\)": lambda: jd.conv(X, W[0, 0]),
    r"conv: x has shape \(6, 4\).*2 spatial": lambda: jd.conv(X[0, 0], W),
    r"conv: x has 3 channels.*must have 4": lambda: jd.conv(X[..., :3], W),
    r"conv: groups is 3.*8": lambda: jd.conv(X, W, groups=3),
    r"conv: stride is 0.*at least 1": lambda: jd.conv(X, W, stride=0),
    r"conv: dilation is \(1, 1, 1\).*2": lambda: jd.conv(X, W, dilation=(1, 1, 1)),
    r"conv: the window \(3, 3\).*\(7, 7\).*\(6, 6\)": lambda: jd.conv(X, W, dilation=3),
    r"conv: padding is 'full'.*causal": lambda: jd.conv(X, W, padding="full"),
    r"conv: padding is \[\(1, 2\)\]": lambda: jd.conv(X, W, padding=[(1, 2)]),
    r"conv: padding_mode is 'wrap'": lambda: jd.conv(X, W, padding_mode="wrap"),
    r"conv: padding.*at most 5 for 'reflect'": lambda: jd.conv(
        X, W, padding=6, padding_mode="reflect"
    ),
    r"conv: bias has shape \(4,\).*\(8,\)": lambda: jd.conv(X, W, C),
    r"conv: residual has shape.*\(2, 4, 4, 8\)": lambda: jd.conv(X, W, residual=X),
    r"conv: activation is 'swishy'.*silu": lambda: jd.conv(X, W, activation="swishy"),
    r"conv: precision is 'exact'": lambda: jd.conv(X, W, precision="exact"),
    r"conv_transpose: x has 4 channels.*8": lambda: jd.conv_transpose(X, W),
    r"conv_transpose: output_padding is 2": lambda: jd.conv_transpose(
        X, W.mT, stride=2, output_padding=2
    ),
    r"conv_transpose: padding is 'causal'": lambda: jd.conv_transpose(X, W.mT, padding="causal"),
    r"conv_transpose: padding is 4": lambda: jd.conv_transpose(X, W.mT, padding=4),
    r"dense: w has shape \(8, 4\).*\(4, out\)": lambda: jd.dense(X, W[0, 0].T),
    r"batch_norm: stats is None.*training=False": lambda: jd.batch_norm(X, training=False),
    r"batch_norm: scale has shape \(4,\).*\(6,\)": lambda: jd.batch_norm(
        X, C, training=True, axis=1
    ),
    r"batch_norm: stats.var has shape": lambda: jd.batch_norm(X, stats=(C, C[:2]), training=True),
    r"batch_norm: axis is 4": lambda: jd.batch_norm(X, training=True, axis=4),
    r"batch_norm: axis is \(3, -1\).*distinct": lambda: jd.batch_norm(
        X, training=True, axis=(3, -1)
    ),
    r"batch_norm: eps is -1": lambda: jd.batch_norm(X, training=True, eps=-1),
    r"batch_norm: x has shape \(1, 4\).*unbiased": lambda: jd.batch_norm(C[None], training=True),
    r"group_norm: groups is 3.*4 channels": lambda: jd.group_norm(X, 3),
    r"group_norm: batch_ndim is 2": lambda: jd.group_norm(X, 2, axis=1, batch_ndim=2),
    r"max_pool: the window \(7, 7\)": lambda: jd.max_pool(X, (7, 7)),
    r"max_pool: padding is 2.*every window": lambda: jd.max_pool(X, (2, 2), padding=2),
    r"max_pool: padding is -1": lambda: jd.max_pool(X, (2, 2), padding=-1),
    r"max_pool: window is \(\)": lambda: jd.max_pool(X, ()),
    r"adaptive_avg_pool: size is \(0, 1\)": lambda: jd.adaptive_avg_pool(X, (0, 1)),
    r"resize: size is None and scale is None": lambda: jd.resize(X),
    r"resize: method is 'lanczos'.*cubic": lambda: jd.resize(X, (2, 2), method="lanczos"),
    r"resize: align_corners is True.*'area'": lambda: jd.resize(
        X, (2, 2), method="area", align_corners=True
    ),
    r"resize: scale is \(0.1, 1\)": lambda: jd.resize(X, scale=(0.1, 1)),
    r"max_unpool: indices has shape": lambda: jd.max_unpool(X, LABELS, (12, 12)),
    r"layer_norm: scale has shape \(4,\).*\(6, 4\)": lambda: jd.layer_norm(X, C, axis=(2, 3)),
    r"local_response_norm: size is 0": lambda: jd.local_response_norm(X, 0),
    r"prelu: slope has shape \(4,\).*\(6,\)": lambda: jd.prelu(X, C, axis=1),
    r"clipped_relu: ceiling is -1": lambda: jd.clipped_relu(X, -1),
    r"softmax: where has shape \(3,\)": lambda: jd.softmax(X, where=C[:3] > 0),
    r"entropy: labels has shape \(6, 6\).*\(2, 6, 6\)": lambda: jd.softmax_cross_entropy(
        X, LABELS[0]
    ),
    r"entropy: label_smoothing is 2": lambda: jd.softmax_cross_entropy(
        X, LABELS, label_smoothing=2
    ),
    r"config: workspace_limit is -1": lambda: jd.config(workspace_limit=-1),
    r"config: implementation is 'gpu'": lambda: jd.config(implementation="gpu"),
}

TYPE_ERRORS = {
    r"conv: x has type int32.*float32": lambda: jd.conv(X.astype("int32"), W),
    r"conv: w has type complex64": lambda: jd.conv(X, W.astype("complex64")),
    r"conv: w is <class 'NoneType'>": lambda: jd.conv(X, None),
    r"conv: stride is 1.5": lambda: jd.conv(X, W, stride=1.5),
    r"softmax: x has type complex64": lambda: jd.softmax(X.astype("complex64")),
    r"max_pool: window is 2.*\(2, 2\)": lambda: jd.max_pool(X, 2),
    r"adaptive_avg_pool: size is 1.*\(1, 1\)": lambda: jd.adaptive_avg_pool(X, 1),
    r"batch_norm: training is .*not traced": lambda: jax.jit(
        lambda t: jd.batch_norm(X, training=t)
    )(True),
    r"batch_norm: stats is .*pair": lambda: jd.batch_norm(X, stats=C, training=True),
    r"entropy: labels has type float32": lambda: jd.softmax_cross_entropy(X, X[..., 0]),
    r"resize: scale is 2.*\(2, 2\)": lambda: jd.resize(X, scale=2),
    r"relu: x has type int32": lambda: jd.relu(LABELS),
    r"config: autotune is 'no'": lambda: jd.config(autotune="no"),
}


@cases(
    "error, message",
    [(ValueError, m) for m in VALUE_ERRORS] + [(TypeError, m) for m in TYPE_ERRORS],
)
def test_bad_arguments(error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape((VALUE_ERRORS | TYPE_ERRORS)[message])
