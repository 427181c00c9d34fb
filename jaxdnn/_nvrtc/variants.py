"""From a variant's text to its cubin. Lowering starts each compile, and the launcher awaits it."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from jaxdnn._core import library
from jaxdnn._nvrtc import compiler, disk_cache

pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32), "jaxdnn-nvrtc")

Constant = int | Sequence[int]


def _definition(name: str, value: Constant) -> str:
    if isinstance(value, Sequence):
        return f"__constant__ constexpr int {name}[] = {{{', '.join(map(str, value))}}};"
    return f"constexpr int {name} = {int(value)};"


def text(
    template: str,
    types: Mapping[str, str],
    constants: Mapping[str, Constant],
    declarations: Sequence[str],
) -> str:
    """The header `variant.cuh`. Its first line names the template that it is for."""
    includes = [d for d in declarations if d.startswith("#include")]
    return "\n".join(
        [
            f"// cuda/{template}.rtc.cu",
            "#pragma once",
            '#include "cuda/fusion/fused.cuh"',
            *includes,
            "namespace jaxdnn::cuda {",
            *(f"using {name} = {kind};" for name, kind in types.items()),
            "using A = Wide<T>;",
            *(_definition(name, value) for name, value in constants.items()),
            *(d for d in declarations if d not in includes),
            "}\n",
        ]
    )


def template_path(variant: str) -> str:
    """Among the sources, as `text` wrote it."""
    return variant.partition("\n")[0].removeprefix("// ")


@functools.cache
def _digest_of_sources() -> str:
    files = sorted(p for p in library.SOURCES.glob("*/**/*") if p.suffix in (".h", ".cuh", ".cu"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _load_or_compile(variant: str, capability: int) -> bytes:
    key = f"{_digest_of_sources()} {compiler.version()} {capability} {variant}"
    name = hashlib.sha256(key.encode()).hexdigest()
    if (binary := disk_cache.load(name)) is None:
        source = f'#include "{template_path(variant)}"\n'
        binary = compiler.compile_cubin(source, {"variant.cuh": variant}, capability)
        disk_cache.store(name, binary)
    return binary


@functools.lru_cache(4096)
def start(variant: str, capability: int) -> Future[bytes]:
    return pool.submit(_load_or_compile, variant, capability)


def cubin(variant: str, capability: int) -> bytes:
    """cc/cuda/runtime/module.cc calls this by name."""
    return start(variant, capability).result()
