"""`doctor`: describe the installation, for a bug report. A broken library is reported, and raises nothing."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hilum.utils.errors import summarize_exception
from hilum.utils.process_tuning import get_cpu_count
from hilum.utils.versions import get_versions

if TYPE_CHECKING:
    import pandas as pd

# Only these are printed, because others, such as HILUM_TOKEN, hold secrets.
_ENVIRONMENT_VARIABLES = ("HILUM_CORES", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE", "HILUM_CACHE_GB")
_MODULES_BY_FORMAT = {
    "PNG, JPEG, BMP": ("PIL.Image", "imagecodecs", "cv2"),
    "TIFF, OME-TIFF": ("tifffile", "imagecodecs"),
    "DICOM": ("pydicom", "highdicom"),
    "slides": ("openslide", "pyvips"),
    "xlsx": ("openpyxl",),
    "PDF reports": ("pypdf",),
}
_TRANSFER_SYNTAXES = {
    "RLE": "RLELossless",
    "JPEG": "JPEGBaseline8Bit",
    "JPEG lossless": "JPEGLosslessSV1",
    "JPEG-LS": "JPEGLSLossless",
    "JPEG 2000": "JPEG2000",
    "HTJ2K": "HTJ2K",
}


class Check(NamedTuple):
    """One line of the report. If `failed`, `value` is the error."""

    section: str
    name: str
    value: str
    failed: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """The result of `doctor`. `print` shows it as the command does."""

    checks: list[Check]

    @property
    def failures(self) -> list[Check]:
        """The checks that found the installation broken. A missing extra or GPU is not a failure."""
        return [check for check in self.checks if check.failed]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per check."""
        import pandas as pd

        return pd.DataFrame(self.checks)

    def __str__(self) -> str:
        name_width = max(len(check.name) for check in self.checks)
        lines = []
        for section in dict.fromkeys(check.section for check in self.checks):
            lines.append(section)
            for check in self.checks:
                if check.section == section:
                    lines.append(f"  {check.name:<{name_width}}  {'FAILED: ' if check.failed else ''}{check.value}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(str(self))}</pre>"


def doctor() -> Diagnosis:
    """Report the versions, devices, precisions, readable formats and the cache. It opens no connection or image."""
    probes: dict[str, dict[str, Callable[[], object]]] = {
        "System": {"platform": platform.platform, "environment": _describe_environment},
        "Devices": {"cpu": _describe_cpu, "cuda": _describe_cuda, "mps": _describe_mps},
        "Precisions": {"prediction on cpu": _describe_cpu_precisions, "training": _describe_training_precision},
        "Formats": {
            **{name: partial(_import_modules, modules) for name, modules in _MODULES_BY_FORMAT.items()},
            "DICOM compression": _describe_dicom_decoders,
            "Heidelberg .vol, .e2e": _describe_heidelberg,
        },
        "Cache": {"directory": _describe_cache_directory, "size": _describe_cache_size},
    }
    checks = [Check("Versions", name, version) for name, version in get_versions().items()]
    for section, section_probes in probes.items():
        checks += [_run_probe(section, name, probe) for name, probe in section_probes.items()]
    return Diagnosis(checks)


def _run_probe(section: str, name: str, probe: Callable[[], object]) -> Check:
    try:
        value, failed = str(probe()), False
    except Exception as error:  # a broken native library can raise anything on import
        value, failed = f"{type(error).__name__}: {summarize_exception(error)}", True
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111 (Path raises if there is none)
    return Check(section, name, value.replace(home + os.sep, "~" + os.sep) if home else value, failed)


def _describe_environment() -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in _ENVIRONMENT_VARIABLES if name in os.environ) or "defaults"


def _describe_cpu() -> str:
    import openvino

    return f"{openvino.Core().get_property('CPU', 'FULL_DEVICE_NAME').strip()}, {get_cpu_count()} usable cores"


def _describe_cuda() -> str:
    import torch

    if not torch.version.cuda:
        return "not available: this is PyTorch's CPU build"
    if not torch.cuda.is_available():
        return f"not available: PyTorch, built for CUDA {torch.version.cuda}, finds no GPU"
    devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    descriptions = [f"{device.name} ({device.total_memory / 1e9:.0f} GB)" for device in devices]
    return f"{', '.join(descriptions)}; CUDA {torch.version.cuda}"


def _describe_mps() -> str:
    import torch

    return "available" if torch.backends.mps.is_available() else "not available"


def _describe_cpu_precisions() -> str:
    from hilum.inference.openvino_engine import get_native_precisions

    return ", ".join(get_native_precisions())


def _describe_training_precision() -> str:
    import torch

    from hilum.networks.devices import find_device, get_autocast_dtype

    device = find_device("auto")
    names = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "fp32"}
    return f"{names[get_autocast_dtype(device)]} on {device.type}"


def _import_modules(module_names: tuple[str, ...]) -> str:
    for name in module_names:
        import_module(name)
    return "readable"


def _describe_dicom_decoders() -> str:
    from pydicom import uid
    from pydicom.pixels import get_decoder

    missing_names = [
        name for name, key in _TRANSFER_SYNTAXES.items() if not get_decoder(getattr(uid, key)).is_available
    ]
    if missing_names:
        raise ImportError(f"pydicom has no decoder for {', '.join(missing_names)}")
    return ", ".join(_TRANSFER_SYNTAXES)


def _describe_heidelberg() -> str:
    if "eyepy" not in get_versions():
        return 'not readable without the extra: pip install ".[heidelberg]"'
    return _import_modules(("eyepy.io.he",))


def _describe_cache_directory() -> str:
    from hilum.utils.disk_cache import get_cache_directory

    directory = get_cache_directory().absolute()
    if not os.access(_find_existing_ancestor(directory), os.W_OK):
        raise PermissionError(f"{directory} is not writable; set HILUM_CACHE to another directory")
    return str(directory)


def _describe_cache_size() -> str:
    from hilum.utils.disk_cache import get_cache_directory, get_cache_size

    free_bytes = shutil.disk_usage(_find_existing_ancestor(get_cache_directory().absolute())).free
    return f"{get_cache_size() / 1e9:.2f} GB, with {free_bytes / 1e9:.0f} GB free on its disk"


def _find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
