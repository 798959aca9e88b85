"""Imports a user's modules of strategies for the command line."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.support.errors import Error, gist


def import_plugins(plugins: Sequence[str] | None) -> None:
    """Import each Python file, or module by name."""
    for plugin in plugins or ():
        try:
            spec = importlib.util.spec_from_file_location(Path(plugin).stem, plugin)
            if spec and spec.loader:
                module = importlib.util.module_from_spec(spec)
                sys.modules.setdefault(spec.name, module)
                spec.loader.exec_module(module)
            else:
                importlib.import_module(plugin)
        except Error:
            raise
        except Exception as error:
            raise Error(f"Cannot import {plugin}: {gist(error)}") from error
