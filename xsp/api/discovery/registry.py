"""The registry of backends and model families. It imports an entry only when that entry is used."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xsp.errors import InputError, unknown


@dataclass(frozen=True)
class Registry:
    """The built-in entries of one kind, and the plugins that installed packages add under the entry point `group`."""

    kind: str
    group: str
    folder: str
    """The folder of a source checkout that contains the built-in packages."""
    builtin: Mapping[str, str]
    """Maps each built-in name to its "module:attribute"."""
    replaceable: Collection[str] = ()
    """The built-in names for which a plugin takes priority, because it may be older than the built-in entry."""

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.builtin, *(entry.name for entry in entry_points(group=self.group))]))

    def load(self, name: str) -> Any:
        """Import and return the object that is registered as `name`."""
        if name in self.builtin and not (name in self.replaceable and entry_points(group=self.group, name=name)):
            self._make_importable(self.builtin[name].partition(".")[0])
            return EntryPoint(name, self.builtin[name], self.group).load()
        for entry in entry_points(group=self.group, name=name):
            try:
                return entry.load()
            except (ImportError, AttributeError) as error:
                raise InputError(f"The {self.kind} {name!r} cannot be loaded from {entry.value}: {error}") from error
        raise unknown(self.kind, name, self.names())

    def _make_importable(self, package: str) -> None:
        """Add the checkout's folder to `sys.path` if `package` is not installed."""
        if package not in sys.modules and find_spec(package) is None:
            sys.path.append(str(Path(__file__).parents[3] / self.folder))
