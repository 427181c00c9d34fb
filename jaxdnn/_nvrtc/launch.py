"""The custom call that launches specialised kernels, as cc/cuda/runtime/launcher.cc reads it."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxdnn._core import library, sections
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._nvrtc import compiler, parameters, variants
from jaxdnn._nvrtc.parameters import WORKSPACE, Binding, Field

_TYPES = dict(float32="float", float64="double", float16="__half", bfloat16="__nv_bfloat16")
_TYPES["uint8"] = "uint8_t"  # It holds FP8.
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_AXES = 5  # Of a tensor map.


@dataclass(frozen=True)
class Launch:
    """One kernel's launch. Types and constants make the variant, and parameters do not."""

    template: str  # Such as "conv/gemm", for cc/cuda/conv/gemm.rtc.cu.
    dtype: Any  # The kernel's `T`.
    constants: Mapping[str, variants.Constant]
    parameters: Mapping[str, Field]
    blocks: Sequence[int]
    threads: Sequence[int]
    shared_bytes: int = 0
    cluster: Sequence[int] = ()
    cooperative: bool = False  # Whether the blocks meet at a barrier, and so must all be resident.
    other_types: Mapping[str, Any] = field(default_factory=dict)

    @property
    def types(self) -> dict[str, Any]:
        """`Rounded` has the precision of the kernel's values, which its functions must match."""
        return {"T": self.dtype, "Rounded": self.dtype, **self.other_types}


def require_compiler(site: Site) -> None:
    if site.device.is_local and (refusal := compiler.refusal(site.device)):
        raise Unsupported(f"{refusal}, so this kernel cannot be compiled")


def _padded(values: Sequence[int], count: int, filler: int) -> list[int]:
    return [*values, *[filler] * (count - len(values))]


def _encoded(binding: Binding, buffers: list[str]) -> list[int]:
    buffer = -1 if binding.buffer == WORKSPACE else buffers.index(binding.buffer)
    axes = (binding.sizes, binding.box, binding.steps)
    tensor_map = [n for each in axes for n in _padded(each, _MOST_AXES, 0)]
    return [binding.kind, binding.offset, buffer, len(binding.sizes), *tensor_map]


def _attributes(site: Site, launch: Launch, buffers: list[str]) -> dict[str, Any]:
    if launch.shared_bytes > site.device.shared_bytes:
        raise Unsupported("this GPU has too little shared memory")
    if any(count > most for count, most in zip(launch.blocks, _MOST_BLOCKS)):
        raise Unsupported("the problem is too large for one launch")
    record = parameters.record("Parameters", **launch.parameters)
    types = {k: _TYPES[np.dtype(t).name] for k, t in launch.types.items()}
    source = variants.text(launch.template, types, launch.constants, record.declarations)
    if site.device.is_local:
        variants.start(source, site.device.capability)
    key = int.from_bytes(hashlib.sha256(source.encode()).digest()[:7])
    grid = [
        n for dims in (launch.blocks, launch.threads, launch.cluster) for n in _padded(dims, 3, 1)
    ]
    return dict(
        source=source,
        launch=[key, *grid, launch.shared_bytes, launch.cooperative],
        parameters=np.frombuffer(record.data + bytes(-len(record.data) % 8), np.int64),
        bindings=[n for binding in record.bindings for n in _encoded(binding, buffers)],
    )


class Target:
    """A name under which XLA knows the launcher, and which profiles show.

    Make it at import, so that an executable from the persistent cache finds it too.

    Variants are loaded in the FFI's initialize stage, before any collective is in flight. XLA calls
    that stage in every run, for about 0.8 µs. In a process with one GPU, a target that `loads_late`
    spares that time, and loads a variant in its first launch.
    """

    names: ClassVar[set[str]] = set()

    def __init__(self, name: str, loads_late: bool = False) -> None:
        self.name = name
        self.names.add(name)
        if library.cuda:
            stages = dict(library.cuda.launcher)
            preload = stages.pop("initialize") if loads_late else None
            library.register_cuda(f"jaxdnn_{name}", stages, preload)

    def __call__(
        self,
        site: Site,
        launches: Sequence[Launch],
        operands: Mapping[str, Any],
        results: Mapping[str, Any],
        workspace: int = 0,
        covers_instances: bool = False,
        aliases: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Any array may be in sections. Unless a launch `covers_instances`, it is repeated for
        each problem of a vmap."""
        require_compiler(site)
        operands, results = sections.flat(operands), sections.flat(results)
        buffers = {**operands, **results}
        attributes = {
            f"{name}{number}": value
            for number, launch in enumerate(launches)
            for name, value in _attributes(site, launch, list(buffers)).items()
        }
        out = site.run(
            self.name,
            operands,
            results,
            aliases=aliases,
            workspace=workspace,
            workspace_bytes=workspace,
            launches=len(launches),
            covers_instances=covers_instances,
            sizes=[math.prod(a.shape) for a in buffers.values()],
            names_and_types=" ".join(f"{n} {np.dtype(a.dtype).name}" for n, a in buffers.items()),
            **attributes,
        )
        return sections.grouped(out.items())
