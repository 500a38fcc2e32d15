"""A workaround for python-gdcm, which pydicom imports."""

import sys
from importlib import import_module
from importlib.util import find_spec

# gdcm imports these Python 2 modules if it finds them, and crashes on any directory or module of the same name.
_PYTHON_2_MODULES = ("dl", "DLFCN")


def preload_gdcm() -> None:
    """Import gdcm with `dl` and `DLFCN` hidden, if either name is importable. Call it before importing pydicom."""
    if "gdcm" in sys.modules or not any(name in sys.modules or find_spec(name) for name in _PYTHON_2_MODULES):
        return
    if not find_spec("gdcm"):
        return
    # NumPy loads the shared C++ runtime. If gdcm comes first, OpenCV's PNG encoder later corrupts the heap.
    import_module("numpy")
    user_modules = {name: sys.modules[name] for name in _PYTHON_2_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_PYTHON_2_MODULES))  # type: ignore[arg-type]  # None makes an import fail
    try:
        import_module("gdcm")
    finally:
        for name in _PYTHON_2_MODULES:
            del sys.modules[name]
        sys.modules.update(user_modules)
