"""The paths of the files that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries the top-level folders inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

DATA = _PACKAGE / "data"
ETC = _SHIPPED / "etc"
HOOKS = _SHIPPED / "prolog_epilog"
WRAPPERS = _SHIPPED / "wrappers"
