"""The primitive layer, which knows no op. It is imported first, and checks JAX's version."""

import re

import jax

OLDEST_JAX = (0, 10, 2)

# An older one would refuse the handlers, and that stops its whole back end.
if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
    _oldest = ".".join(map(str, OLDEST_JAX))
    raise ImportError(
        f"jaxdnn needs JAX {_oldest} or newer, and this is {jax.__version__}. "
        f'Run pip install --upgrade "jax>={_oldest}", with [cuda13] or [cuda12] for a GPU.'
    )
