"""`jaxdnn.config` and the environment variables that give its defaults."""

import numbers
import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax

IMPLEMENTATIONS = (None, "native", "cudnn", "xla")
_TRUTHS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_XLA_DETERMINISM = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)", re.IGNORECASE
)


def check_implementation(op: str, implementation: object) -> None:
    if not (isinstance(implementation, str | None) and implementation in IMPLEMENTATIONS):
        raise ValueError(
            f"{op}: implementation is {implementation!r}; it must be one of {IMPLEMENTATIONS}"
        )


@dataclass(frozen=True)
class Settings:
    implementation: str | None = None
    deterministic: bool = False
    autotune: bool = True
    workspace_limit: int | None = None

    def __post_init__(self) -> None:
        check_implementation("config", self.implementation)
        for name in ("deterministic", "autotune"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"config: {name} is {value!r}; it must be True or False")
        limit = self.workspace_limit
        if limit is not None and not (isinstance(limit, numbers.Integral) and limit >= 0):
            raise ValueError(
                f"config: workspace_limit is {limit!r}; it must be None or a number of bytes, "
                "0 or more"
            )

    @property
    def repeatable(self) -> bool:
        """Whether this setting or XLA's own flag asks for the same bits on every run."""
        return self.deterministic or bool(_XLA_DETERMINISM.search(os.getenv("XLA_FLAGS", "")))


def _from_environment() -> Settings:
    parsers: dict[str, Any] = {
        "implementation": lambda text: None if text == "none" else text,
        "deterministic": lambda text: _TRUTHS.get(text, text),
        "autotune": lambda text: _TRUTHS.get(text, text),
        "workspace_limit": lambda text: int(text) if text.isdecimal() else text,
    }
    settings = Settings()
    for name, parse in parsers.items():
        variable = f"JAXDNN_{name.upper()}"
        if text := os.getenv(variable, "").strip().lower():
            try:
                settings = replace(settings, **{name: parse(text)})
            except (TypeError, ValueError) as error:
                raise ValueError(f"{variable}: {str(error).removeprefix('config: ')}") from None
    return settings


_context = jax.make_user_context(_from_environment())
_UNCHANGED: Any = object()


def current() -> Settings:
    return _context.value


def config(
    *,
    implementation: str | None = _UNCHANGED,
    deterministic: bool = _UNCHANGED,
    autotune: bool = _UNCHANGED,
    workspace_limit: int | None = _UNCHANGED,
) -> AbstractContextManager[Any]:
    """Changes the settings of the ops traced inside a `with` block, and of their derivatives.

    A setting that is not given keeps its value. Settings are local to a thread and are part of
    `jit`'s cache key. Their defaults come from `JAXDNN_IMPLEMENTATION` and so on.

    Args:
        implementation: The one that calls passing `None` try first. They still fall back.
        deterministic: Use only algorithms whose bits repeat, and never choose by timing.
        autotune: Time a convolution's forms and cuDNN's engines. `False` takes the first of each.
        workspace_limit: The most scratch memory that one call may use, in bytes.

    Examples:
        >>> with jaxdnn.config(implementation="xla"):
        ...     jaxdnn.explain(jaxdnn.softmax, jnp.ones((8, 64))).rows[0].reason
        'preferred by the settings'
    """
    given = dict(
        implementation=implementation,
        deterministic=deterministic,
        autotune=autotune,
        workspace_limit=workspace_limit,
    )
    changes: dict[str, Any] = {k: v for k, v in given.items() if v is not _UNCHANGED}
    return _context(replace(current(), **changes))
