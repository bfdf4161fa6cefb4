"""Loaded by any Python that a verifier starts: installed modules win over files in the workspace.

Else a planted `json.py` would run inside the verifier. The agent's own modules can still be imported.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder

INSTALLED = list(sys.path)  # Python adds the script's folder, or the current one, only later


class InstalledFirst:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = path is not None or name in ("test", "tests")  # tasks have these, and so may an installation
        spec = None if ours else PathFinder.find_spec(name, INSTALLED)
        return spec if spec and spec.loader else None


sys.meta_path.insert(sys.meta_path.index(PathFinder), InstalledFirst())
