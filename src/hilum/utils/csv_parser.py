"""A private instance of the standard library's CSV parser, with a field size limit of its own.

`csv.field_size_limit` applies to the whole process. The limit is state of the `_csv` extension module, so a second
instance of that module can have a higher limit without changing the user's.
"""

from importlib.util import find_spec, module_from_spec
from types import ModuleType


def create_csv_parser(field_size_limit: int) -> ModuleType:
    """Return a module whose `reader` and `Error` work like those of `csv`, with a limit in characters per field."""
    spec = find_spec("_csv")
    assert spec and spec.loader
    parser = module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(field_size_limit)
    return parser
