"""State outside the user's own variables: the globals of a library that the program imports, and PyTorch's switches."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
import types
from typing import Any, Callable, Collection, Iterable

from slurm_miso.job._resume import kinds
from slurm_miso.job._resume.contents import Aspect, Globals
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import torch

# Their globals are registries, caches and handles of this process, or generators that `randomness` carries.
_KNOWN_LIBRARIES = kinds.REPORTING_PACKAGES | {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torch_geometric", "timm", "triton", "bitsandbytes"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate", "peft", "trl", "diffusers"),
    *("datasets", "evaluate", "tokenizers", "safetensors", "huggingface_hub", "sentencepiece", "tiktoken", "nltk"),
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "numba", "sympy", "networkx", "h5py", "joblib", "einops"),
    *("PIL", "cv2", "skimage", "imageio", "soundfile", "librosa", "matplotlib", "seaborn", "plotly", "lightgbm"),
    *("hydra", "omegaconf", "yaml", "jsonargparse", "pydantic", "click", "typer", "tyro", "absl", "typing_extensions"),
    *("tqdm", "rich", "loguru", "psutil", "pynvml", "requests", "fsspec", "regex", "submitit", "xgboost", "slurm_miso"),
    *("ujson", "orjson", "msgpack", "xxhash", "zstandard", "lz4", "lmdb", "pycocotools", "av", "pydantic_core"),
}
_OF_THIS_PROCESS = (
    *(f"{package.upper().partition('_')[0]}_" for package in kinds.REPORTING_PACKAGES),
    *("SLURM", "TORCH", "TRITON_", "CUDA_", "NCCL_", "MASTER_", "KMP_", "RAY_"),
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class ModuleData(Globals):
    """A module's variables, without its functions, classes and imports."""

    def read(self) -> dict[Any, Any]:
        return {name: it for name, it in super().read().items() if not issubclass(type(it), _DEFINITIONS)}


def of_libraries(users: Iterable[Aspect]) -> dict[str, Aspect]:
    """The modules of each installed package that these namespaces import from, unless we know the package."""
    values = (value for namespace in users for value in namespace.read().values())
    packages = set(filter(is_unknown_library, {_package_of(value) for value in values}))
    modules = {name: it for name, it in sorted(sys.modules.copy().items()) if name.partition(".")[0] in packages}
    return {name: ModuleData(vars(it)) for name, it in modules.items() if isinstance(it, types.ModuleType)}


def _package_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    else:
        name = value.__module__ if issubclass(kind, _DEFINITIONS) else kind.__module__
    return str(name).partition(".")[0]


def is_unknown_library(package: str) -> bool:
    if package in _KNOWN_LIBRARIES or is_user_module(package):
        return False
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return isinstance(file, str) and ("-packages" in file or not file.startswith(_STANDARD_LIBRARY + os.sep))


def imported_since(earlier: Collection[str]) -> list[str]:
    """The user's modules that the loop was the first to import, apart from code that a library has generated."""
    new = (name for name in sorted(sys.modules) if name not in earlier and is_user_module(name))
    packages = {name: name.partition(".")[0] for name in new}
    return [
        name
        for name, package in packages.items()
        if package not in (*_KNOWN_LIBRARIES, "transformers_modules")
        and importlib.machinery.PathFinder.find_spec(package)
    ]


def of_modules(names: Iterable[str]) -> dict[str, Aspect]:
    return {f"module {name}": ModuleData(vars(importlib.import_module(name))) for name in names}


def environment() -> dict[str, str]:
    """Without the variables in which libraries and launchers note the sockets, ids and folders of this process."""
    return {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith(_OF_THIS_PROCESS)}


def environment_changes(before: dict[str, str]) -> dict[str, str | None]:
    now = environment()
    return {name: now.get(name) for name in {*before, *now} if now.get(name) != before.get(name)}


def change_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _switch(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _matmul_precision() -> str | None:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # the program sets it for each backend
        return None


class TorchSwitches(Aspect):
    def __init__(self) -> None:
        super().__init__(torch)
        self._switches = {
            "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
            "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
            "matmul_precision": (_matmul_precision, lambda it: it and torch.set_float32_matmul_precision(it)),
            **{f"cudnn.{it}": _switch(torch.backends.cudnn, it) for it in ("enabled", "benchmark", "deterministic")},
        }

    def read(self) -> dict[Any, Any]:
        return {name: get() for name, (get, _) in self._switches.items()}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for name, value in values.items():
            self._switches[name][1](value)
