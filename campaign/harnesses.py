"""From the `harnesses` and `mcp_servers` of a campaign file to programs that can run anywhere, files and all."""

import json
import re
import shlex
from pathlib import Path

from campaign.file import CampaignFile
from campaign.inputs import as_scripts, below, entries_below, read_bytes, read_text, suggestion
from campaign.settings import HarnessSettings, ProgramSettings
from sandboxes.harness import Harness, Program
from sandboxes.installs import PYTHON, Install
from sandboxes.job import Image
from sandboxes.presets import PRESETS
from sandboxes.presets.preset import Options
from trees.errors import BadInput

MAX_FILES_MB = 64
_SCRIPT = re.compile(r"(?<![\w./-])(?:\./)?\w[\w-]*(?:[./]\w[\w-]*)*\.(?:py|sh|js|mjs)\b")


def read_harnesses(file: CampaignFile) -> list[Harness]:
    harnesses: dict[str, Harness] = {}
    for i, settings in enumerate(file.settings.harnesses):
        with file.blaming("harnesses", i):
            harness = _read_harness(settings, file.folder("harnesses", i))
            if harnesses.setdefault(harness.name, harness) is not harness:
                raise BadInput(f"two harnesses are named {harness.name}")
    return list(harnesses.values())


def read_servers(file: CampaignFile) -> dict[str, Program]:
    servers = {}
    for name, settings in file.settings.mcp_servers.items():
        with file.blaming("mcp_servers", name):
            servers[name] = _read_program(settings, file.folder("mcp_servers", name), f"mcp-{name}")
    return servers


def _read_harness(settings: HarnessSettings, folder: Path) -> Harness:
    name, preset = settings.name, ""
    if settings.command is not None:
        if given := settings.model_fields_set & {"preset", "trimmed", "config", "max_turns"}:
            raise BadInput(f"{min(given)} is for a preset, and a command would not heed it")
    elif (preset := (settings.preset or name).strip().lower()) not in PRESETS:
        hint = suggestion(preset, PRESETS) or ". Write your own as {name: mine, command: python3 agent.py}"
        raise BadInput(f"{settings.preset or name} is not one of the presets ({', '.join(PRESETS)}){hint}")
    elif preset == "shell" and (settings.args or settings.config):
        raise BadInput("shell takes no args or config")
    elif settings.max_turns and not PRESETS[preset].TRAITS.takes_max_turns:
        raise BadInput(f"{preset} has no limit on turns that max_turns could set")
    return Harness(
        name if settings.preset or not preset else preset,
        preset,
        _read_program(settings, folder, "harness"),
        settings.train or ("main" if preset else "all"),
        Options(settings.trimmed, tuple(settings.args), json.dumps(settings.config, default=str), settings.max_turns),
        _read_image(settings.image, folder) if settings.image else None,
        settings.weight,
    )


def _read_image(name: str, folder: Path) -> Image:
    path = below(folder, name).resolve()
    context = path.parent if path.name == "Dockerfile" else path
    if (context / "Dockerfile").is_file():
        return Image(context=str(context))
    if name.startswith((".", "/", "~")) or path.name == "Dockerfile":
        raise BadInput(f"image: {context} has no Dockerfile")
    return Image(name)


def _read_program(settings: ProgramSettings, folder: Path, name: str) -> Program:
    packages = []
    for entry in settings.requirements:
        text = read_text(below(folder, entry), limit_mb=1) if entry.endswith(".txt") else entry
        packages += [line for raw in text.splitlines() if (line := re.sub(r"(^|\s)#.*", "", raw).strip())]
    if option := next((line for line in packages if line.startswith(("-", ".", "/"))), None):
        raise BadInput(f"requirements: {option!r} is not a package from an index. For more than those, use an image")
    install = Install(name, PYTHON, pip=tuple(packages)) if packages else None
    command = settings.command and " ".join([settings.command, *map(shlex.quote, settings.args)])
    settings = settings.model_copy(update={"command": command})
    return Program(command or "", _read_files(settings, folder), settings.env, install)


def _read_files(settings: ProgramSettings, folder: Path) -> dict[str, bytes]:
    if isinstance(settings.files, dict):
        return {name: content.encode() for name, content in settings.files.items()}
    paths = settings.files
    if paths is None:  # the scripts that the command names
        paths = [Path(name) for name in _SCRIPT.findall(settings.command or "") if (folder / name).is_file()]
    files, size = {}, 0
    for path in paths:
        source = below(folder, path)
        outside = not path.parts or path.parts[0] in ("/", "~") or ".." in path.parts
        name = Path(source.resolve().name) if outside else path
        for inner in _files_below(source) if source.is_dir() else [source]:
            content = files[str(name / inner.relative_to(source))] = read_bytes(inner, MAX_FILES_MB)
            if (size := size + len(content)) > MAX_FILES_MB << 20:
                raise BadInput(f"its files are over the limit of {MAX_FILES_MB} MB")
    return as_scripts(files)


def _files_below(folder: Path) -> list[Path]:
    entries = entries_below(folder, skips=lambda name: name.startswith(".") or name == "__pycache__")  # .git, .env
    return [Path(entry) for _, entry in entries if entry.is_file()]
