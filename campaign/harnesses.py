"""From the `harnesses` of a campaign file to harnesses that can run anywhere, files and all."""

import re
from dataclasses import replace
from pathlib import Path

from campaign.file import CampaignFile
from campaign.inputs import read_bytes, suggestion
from campaign.settings import HarnessSettings
from sandboxes.harness import Harness, shell
from trees.errors import BadInput

PRESETS = {"shell": shell}
MAX_FILES_MB = 64
_SCRIPT = re.compile(r"(?<![\w./-])(?:\./)?\w[\w-]*(?:[./]\w[\w-]*)*\.(?:py|sh|js|mjs)\b")


def read_harnesses(file: CampaignFile) -> list[Harness]:
    harnesses: dict[str, Harness] = {}
    for i, settings in enumerate(file.settings.harnesses):
        try:
            harness = _read_harness(settings, file.folder("harnesses", i))
            if harnesses.setdefault(harness.name, harness) is not harness:
                raise BadInput(f"two harnesses are named {harness.name}")
        except BadInput as error:
            raise file.error(("harnesses", i), str(error)) from error
    return list(harnesses.values())


def _read_harness(settings: HarnessSettings, folder: Path) -> Harness:
    if settings.command is not None:
        if settings.max_turns:
            raise BadInput("max_turns is for the shell preset, and a command would not heed it")
        harness = Harness(settings.name, settings.command, {}, {}, "all")
    elif preset := PRESETS.get(settings.name.lower()):
        harness = preset(settings.max_turns) if settings.max_turns else preset()
    else:
        hint = suggestion(settings.name, PRESETS) or ". Write your own as {name: mine, command: python3 agent.py}"
        raise BadInput(f"{settings.name} is not one of the presets ({', '.join(PRESETS)}){hint}")
    return replace(harness, files=_read_files(settings, folder), train=settings.train or harness.train)


def _read_files(settings: HarnessSettings, folder: Path) -> dict[str, bytes]:
    if isinstance(settings.files, dict):
        return {name: content.encode() for name, content in settings.files.items()}
    paths = settings.files
    if paths is None:  # the scripts that the command names
        paths = [Path(name) for name in _SCRIPT.findall(settings.command or "") if (folder / name).is_file()]
    files, size = {}, 0
    for path in paths:
        source = folder / path.expanduser()
        name = (
            Path(source.resolve().name) if not path.parts or path.parts[0] in ("/", "~") or ".." in path.parts else path
        )
        for inner in sorted(p for p in source.rglob("*") if p.is_file()) if source.is_dir() else [source]:
            within = inner.relative_to(source)
            if not any(part.startswith(".") or part == "__pycache__" for part in within.parts):  # .git, .env
                content = read_bytes(inner, MAX_FILES_MB)
                # Saved on Windows, a shell script would fail on its first line.
                is_script = inner.suffix == ".sh" or content.startswith(b"#!")
                files[str(name / within)] = (
                    content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") if is_script else content
                )
                if (size := size + len(content)) > MAX_FILES_MB << 20:
                    raise BadInput(f"its files are over the limit of {MAX_FILES_MB} MB")
    return files
