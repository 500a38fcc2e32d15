"""Train, check and run medical-image models from the labels a hospital already has.

`__init__.pyi` lists the public names. Each is imported on first use, so a command loads only the libraries it needs.
"""

import os

import lazy_loader

from hilum.utils.gdcm_import import preload_gdcm

# These libraries send telemetry from the moment that they are imported, so this must come first.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0"
)
preload_gdcm()

_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    preload_gdcm()  # again, since `sys.path` or the working directory may have changed
    return _import_attribute(name)
