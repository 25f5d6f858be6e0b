"""Puts the accelerator in the wheel. If it cannot be compiled, the wheel is built without it."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AcceleratorHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(self.root, "ct2stream", "native", "build.py")))
        self._scratch = tempfile.TemporaryDirectory()
        if not native["is_supported"]():
            return
        home: Path = native["LIBRARY"]
        if version == "editable" and home.exists():  # its name has a hash of its sources
            return
        library = home if version == "editable" else Path(self._scratch.name, home.name)
        try:
            native["build"](library)
        except (native["BuildError"], OSError) as error:
            self.app.display_warning(f"Going on without the accelerator. {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = home.relative_to(self.root).as_posix()
            # It is loaded with ctypes, so any Python will do.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
