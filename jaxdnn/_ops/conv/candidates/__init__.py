"""The ways to run a convolution. Each file here defines one, as `CANDIDATE`."""

import importlib
import pkgutil
from types import ModuleType

from jaxdnn._core.candidate import Candidate


def modules() -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def of_pass(result: str) -> list[Candidate]:
    return [module.CANDIDATE(result) for module in modules()]
