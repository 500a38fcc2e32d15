"""The installed versions of Python, hilum and its dependencies."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version

_DEVELOPMENT_MARKER = re.compile(r"""extra == ['"]dev['"]""")


def get_versions() -> dict[str, str]:
    """Return the version of Python, hilum and each installed direct dependency, without importing any."""
    versions = {"python": platform.python_version(), "hilum": version("hilum")}
    for requirement in requires("hilum") or []:
        if not _DEVELOPMENT_MARKER.search(requirement):
            name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
            with suppress(PackageNotFoundError):  # an extra that is not installed
                versions[name] = version(name)
    return versions
