"""Programs that are installed once, into a cache, and mounted read-only into any sandbox or image.

Each brings its own Node.js or Python from conda-forge, so that neither the host nor the image needs one.
"""

import asyncio
import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from trees.errors import Failure
from trees.lineage import digest
from trees.storage import CACHE
from trees.wire import record

NODE = ("nodejs 26.10.*",)
PYTHON = ("python 3.15.*", "pip")
ARM = platform.machine() in ("arm64", "aarch64")
INSTALL_SECONDS = 1800


@record
class Install:
    name: str
    conda: tuple[str, ...]
    npm: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()  # files, once it is installed

    @property
    def folder(self) -> Path:
        return CACHE / "installs" / f"{self.name}-{digest(*self.conda, *self.npm, *self.pip, *self.remove)[:12]}"

    @property
    def mount(self) -> str:
        return f"/opt/arborl/{self.name}"

    @property
    def modules(self) -> str:
        return f"{self.mount}/lib/node_modules"


def ensure(install: Install) -> None:
    """A folder that exists is whole."""
    if install.folder.exists():
        return
    print(f"Installing {' '.join(install.npm + install.pip or install.conda)} into {install.folder}", flush=True)
    scratch, mask = install.folder.with_name(f".{install.folder.name}"), os.umask(0o022)
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{scratch}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not install.folder.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                asyncio.run(asyncio.wait_for(_install_conda(install, scratch), INSTALL_SECONDS))
                _install_packages(install, scratch)
                scratch.rename(install.folder)
    except Exception as error:  # rattler's errors have no common base
        cause = getattr(error, "stderr", None) or str(error) or f"waited {INSTALL_SECONDS} s"
        raise Failure(f"{install.name} could not be installed: {cause[-1500:].strip()}") from error
    finally:
        os.umask(mask)


async def _install_conda(install: Install, folder: Path) -> None:
    import rattler

    oldest = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}  # the oldest image that it is to run in
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in oldest.items()
    ]
    subdir = rattler.Subdir("linux-aarch64" if ARM else "linux-64")
    records = await rattler.solve(["conda-forge"], install.conda, platforms=[subdir, "noarch"], virtual_packages=system)
    await rattler.install(
        records, folder, CACHE / "conda", platform=subdir, show_progress=False, alternative_target_prefix=install.mount
    )


def _install_packages(install: Install, folder: Path) -> None:
    commands: list[list[Any]] = []
    if install.npm:  # no package's own scripts run on the host
        npm = [folder / "bin/node", folder / "lib/node_modules/npm/bin/npm-cli.js", "install", "--global"]
        commands.append([*npm, f"--prefix={folder}", "--ignore-scripts", "--no-audit", "--no-fund", *install.npm])
    if install.pip:
        commands.append([folder / "bin/python3", "-I", "-m", "pip", "install", "--quiet", *install.pip])
    for command in commands:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=INSTALL_SECONDS, cwd=folder)
    for name in install.remove:
        (folder / name).unlink()
    for script in (folder / "bin").iterdir() if install.pip else ():  # pip wrote where Python is now into each
        text = b"" if script.is_symlink() or not script.is_file() else script.read_bytes()
        if text.startswith(b"#!") and bytes(folder) in text:
            script.write_bytes(text.replace(bytes(folder), install.mount.encode()))
