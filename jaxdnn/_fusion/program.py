"""Prints a step as the CUDA that cc/cuda/fusion/fused.cuh runs in a kernel."""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxdnn._core.call import Widths
from jaxdnn._fusion import expression
from jaxdnn._fusion.chain import Step
from jaxdnn._fusion.expression import (
    IN_FP8,
    Expression,
    Z,
    apply,
    in_order,
    invariant_parts,
    is_wide,
)
from jaxdnn._fusion.operations import OPERATIONS
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.parameters import Value, pointer, pointers

_SINGLE_INSTRUCTIONS = {
    *("add", "sub", "mul", "neg", "abs", "max", "min", "relu"),
    *("gt", "ge", "eq", "ne", "and", "select"),
}
_OF_A_FUNCTION = 6  # A SiLU's.
_OF_OTHERS = dict(
    round=2, clipped_relu=2, leaky_relu=2, stop_gradient=0, exp=2, gelu=14, normal_cdf=13
)


def _without_divisions(root: Expression) -> Expression:
    """A divisor by channel is inverted once for the channel."""
    new: dict[Expression, Expression] = {}
    for e in in_order([root]):
        args = [new[arg] for arg in e.args]
        if e.op == "div" and args[1].is_by_sample and not e.is_by_sample:
            new[e] = args[0] * (1 / args[1])
        else:
            new[e] = apply(e.op, *args) if args else e
    return new[root]


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"A({value!r})"
    return f"A(__longlong_as_double({struct.unpack('q', struct.pack('d', value))[0]}))"


def _statements(
    outputs: Mapping[str, Expression], leaves: Mapping[Expression, str]
) -> Iterable[str]:
    """Computes each output, and starts its statement with its key."""
    texts, lines = dict(leaves), list[str]()

    def text(e: Expression) -> str:
        if e.op == "constant":
            return _literal(float(e.label))
        if e not in texts:
            value = OPERATIONS[e.op].cuda.format(*map(text, e.args))
            texts[e] = f"v{len(lines)}"
            lines.append(f"const {'bool' if e.is_boolean else 'A'} {texts[e]} = {value};")
        return texts[e]

    endings = [f"{start} {text(e)};" for start, e in outputs.items()]
    return (f"    {line}" for line in lines + endings)


class Program:
    """Results that are the same expression share a buffer, which has the name of the first.

    The kernel computes the tensor named `supplied` itself.
    """

    def __init__(self, step: Step, supplied: str = "") -> None:
        self._step = step = step.map(_without_divisions)
        self._supplied = supplied
        self.tensors = [n for n in step.reads("tensor") if n != supplied and not is_wide(n)]
        self.wide_tensors = [*filter(is_wide, step.reads("tensor"))]
        self.by_channel, self.by_sample = step.reads("channel"), step.reads("sample")
        self.reads_mask = bool(step.reads("bit"))
        self.prepared = invariant_parts(step.roots)
        self._owners: dict[str, str] = {}
        self.wide_results = [*self._distinct(pair for pair in step.emits if is_wide(pair[0]))]
        self.in_fp8 = [*self._distinct(pair for pair in step.emits if pair[0].endswith(IN_FP8))]
        emitted = self._distinct([pair for pair in step.emits if pair[0] not in self._owners])
        self.results = [name for name, e in emitted.items() if not e.is_boolean]
        self.writes_mask = len(self.results) < len(emitted)
        self.sample_sums = list(self._distinct(step.sample_sums))
        self.sums = [*self._distinct(step.sums), *self.sample_sums]
        self.is_by_sample = step.is_by_sample

    def _distinct(self, outputs: Iterable[tuple[str, Expression]]) -> dict[str, Expression]:
        first: dict[Expression, str] = {}
        self._owners |= {name: first.setdefault(e, name) for name, e in outputs}
        return {name: e for e, name in first.items()}

    @property
    def streams(self) -> int:
        """How many full arrays it reads. A wide one counts twice."""
        return len(self.tensors) + 2 * len(self.wide_tensors) + self.reads_mask

    @property
    def wide(self) -> list[str]:
        return self.wide_tensors + self.wide_results

    @functools.cached_property
    def instructions(self) -> int:
        """Roughly how many an element takes."""
        computed = (e for e in in_order(self._step.roots) if e.args and not e.is_by_sample)
        lengths = dict.fromkeys(_SINGLE_INSTRUCTIONS, 1) | _OF_OTHERS
        return sum(lengths.get(e.op, _OF_A_FUNCTION) for e in computed) + len(self.sums)

    def operands(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        names = [*self.tensors, *self.by_channel, *self.by_sample, *["mask"] * self.reads_mask]
        return {name: arrays[name] for name in names + self.wide_tensors}

    def written(self, like: Any) -> dict[str, Any]:
        """The types of its tensors among the results, where `like` has that of a narrow one."""
        wide = jax.ShapeDtypeStruct(like.shape, "float32")
        return dict.fromkeys(self.results, like) | dict.fromkeys(self.wide_results, wide)

    def collect(self, out: Mapping[str, Any]) -> dict[str, Any]:
        """A kernel's results, with those that share a buffer under each of their names."""
        return {**out, **{name: out[owner] for name, owner in self._owners.items()}}

    def totals(self, sums: Mapping[str, Any], over_shards: Callable[[Any], Any]) -> dict[str, Any]:
        """From a kernel's sums of `(samples, channels)`, with one sample unless `is_by_sample`."""
        return {n: v if n in self.sample_sums else over_shards(v.sum(0)) for n, v in sums.items()}

    def parameter(self, name: str, element: str = "T", section: str = "") -> Value:
        """The kernel's `Fused`, whose type gets this name, for tensors of the type `element`.

        The names of the tensors' buffers end in `section`.
        """
        fields = dict(
            tensors=pointers(element, [tensor + section for tensor in self.tensors]),
            by_channel=pointers("A", self.by_channel + self.by_sample),
            results=pointers(element, [result + section for result in self.results]),
            wide=pointers("A", self.wide),
            in_fp8=pointer("uint8_t", "".join(self.in_fp8)),
            mask=pointer("uint8_t", "mask" if self.reads_mask or self.writes_mask else None),
        )
        declaration = f"{self.code(name, element)}\nusing {name} = Fused<{element}, {name}Code>;"
        return parameters.declared(name, declaration, fields)

    def in_sections(self, widths: Widths, channels: int, element: str = "T") -> Value:
        """An `Epilogue` for each section of its tensors."""
        each = lambda section, _: self.parameter("Epilogue", element, section)
        return parameters.in_sections(widths, channels, each)

    def code(self, name: str, element: str = "T") -> str:
        step, results = self._step, self._step.results
        counts = dict(
            kTensors=len(self.tensors),
            kByChannel=len(self.by_channel),
            kBySample=len(self.by_sample),
            kPrepared=len(self.prepared),
            kResults=len(self.results),
            kWideTensors=len(self.wide_tensors),
            kWideResults=len(self.wide_results),
            kSums=len(self.sums),
            kReadsMask=self.reads_mask,
            kWritesMask=self.writes_mask,
            kWritesFp8=len(self.in_fp8),
            kIsIdentity=step.value is Z,
        )
        small = [*map(expression.channel, self.by_channel), *map(expression.sample, self.by_sample)]
        given = {e: f"given[{k}][i]" for k, e in enumerate(small)}
        prepared = {f"prepared[{k}] =": e for k, e in enumerate(self.prepared)}
        leaves = {
            Z: "z",
            expression.BIT: "(inputs.bits >> i & 1)",
            expression.tensor(self._supplied): "inputs.supplied[i]",
            **{expression.tensor(n): f"tensors[{k}][i]" for k, n in enumerate(self.tensors)},
            **{
                expression.tensor(n): f"inputs.wide[{k}].parts[i]"
                for k, n in enumerate(self.wide_tensors)
            },
            **{e: f"prepared[{k}]" for k, e in enumerate(self.prepared)},
        }
        outputs = {
            **{f"outputs.results[{k}][i] =": results[n] for k, n in enumerate(self.results)},
            **{f"outputs.wide[{k}][i] =": results[n] for k, n in enumerate(self.wide_results)},
            **{f"outputs.terms[{k}][i] =": results[n] for k, n in enumerate(self.sums)},
            **({"outputs.bits[i] =": results["mask"]} if self.writes_mask else {}),
            **({"outputs.in_fp8[i] =": results[self.in_fp8[0]]} if self.in_fp8 else {}),
            "return": step.value,
        }
        return "\n".join(
            [
                f"struct {name}Code {{",
                f"  using Stored = {element};",
                *(f"  static constexpr int {key} = {int(n)};" for key, n in counts.items()),
                "  template <typename Given>",
                "  static __forceinline__ void Prepare(const Given& given, int i, A* prepared) {",
                *_statements(prepared, given),
                "  }",
                "  template <typename Tensors, typename Inputs, typename Outputs>",
                "  static __forceinline__ A Apply(A z, const Tensors& tensors,",
                "      const Inputs& inputs, const A* prepared, Outputs& outputs, int i) {",
                *_statements(outputs, leaves),
                "  }",
                "};",
            ]
        )


program_of = functools.lru_cache(1024)(Program)
