"""Read a campaign file and its `key=value` overrides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from campaign.inputs import below, describe, read_text, suggestion
from campaign.settings import Campaign
from trees.errors import BadInput

Key = tuple[str | int, ...]
COMMAND_LINE = "the command line"
MAX_VALUES = 100_000  # aliases counted each time


@dataclass(frozen=True)
class CampaignFile:
    """The settings, and where each was written: for errors, and as the base of its relative paths."""

    settings: Campaign
    path: Path
    places: dict[Key, str]

    def folder(self, *key: str | int) -> Path:
        return Path.cwd() if _place(self.places, key) == COMMAND_LINE else self.path.absolute().parent

    def error(self, key: Key, cause: str) -> BadInput:
        return _error(self.places, key, cause)

    @contextmanager
    def blaming(self, *key: str | int) -> Iterator[None]:
        """Bad input met inside is put down to this key."""
        try:
            yield
        except BadInput as error:
            raise self.error(key, str(error)) from error


def read_campaign(path: Path, overrides: Sequence[str] = ()) -> CampaignFile:
    places: dict[Key, str] = {(): str(path)}
    values = _parse(read_text(path, limit_mb=16), (), str(path), places)
    if not isinstance(values, dict):
        raise BadInput(f"{path}: a campaign file is a list of `key: value` lines")
    for override in overrides:
        _override(values, override, places)
    try:
        settings = Campaign.model_validate({"run_dir": f"runs/{path.stem}"} | values)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it is reported first.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key, unknown = problem["loc"], problem["type"] == "extra_forbidden"
        key = key[: key.index("files", 2) + 1] if "files" in key[2:] else key
        raise _error(places, key, f"unknown key{_nearest(key)}" if unknown else describe(problem)) from error
    file = CampaignFile(settings, path, places)

    def resolved(value: Any, *key: str) -> Any:
        if isinstance(value, BaseModel):
            return value.model_copy(update={name: resolved(inner, *key, name) for name, inner in value})
        if isinstance(value, list) and key != ("harnesses",):
            return [resolved(inner, *key) for inner in value]
        return below(file.folder(*key), value) if isinstance(value, Path) else value

    return CampaignFile(resolved(settings), path, places)


def _override(values: dict[str, Any], override: str, places: dict[Key, str]) -> None:
    name, equals, text = override.partition("=")
    if not equals or not name:
        raise BadInput(f"{COMMAND_LINE}: {override!r} is not of the form key=value")
    key: tuple[str, ...] = ()
    for part in name.strip().split("."):
        key += (_as_key(part, key),)
    for part in key[:-1]:
        values = values.setdefault(part, {})
        if not isinstance(values, dict):
            raise BadInput(f"{COMMAND_LINE}: {name}: {part} is not a section")
    for inner in [inner for inner in places if inner[: len(key)] == key]:
        del places[inner]
    places[key] = COMMAND_LINE
    if (value := _parse(text, key, COMMAND_LINE, places)) is None:
        values.pop(key[-1], None)
    else:
        values[key[-1]] = value


def _parse(text: str, root: Key, source: str, places: dict[Key, str]) -> Any:
    """YAML with its scalars left as text, for the settings to read: so a command `true` is a command.

    Keys are made lower case, a repeated one is an error, and an empty value means the default.
    """

    def place(mark: Any) -> str:
        return source if source == COMMAND_LINE or mark is None else f"{source}:{mark.line + 1}"

    def read(node: yaml.Node, key: Key) -> Any:
        if len(key) > 16 or len(places) > MAX_VALUES:
            raise BadInput(f"{place(node.start_mark)}: too many values, or nested too deeply")
        places.setdefault(key, place(node.start_mark))
        if isinstance(node, yaml.SequenceNode):
            return [read(item, (*key, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value in node.value:
            if (name := _as_key(str(name_node.value), key)) == "<<":
                for inner in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    if not isinstance(base := read(inner, key), dict):
                        raise BadInput(f"{place(inner.start_mark)}: << takes a mapping")
                    merged |= base
                continue
            if name in mapping:
                raise BadInput(f"{place(name_node.start_mark)}: {name} is given twice")
            places[*key, name] = place(name_node.start_mark)
            mapping[name] = read(value, (*key, name))
        if key[-1:] == ("config",):  # a harness's own, so its values have YAML's types
            return yaml.SafeLoader("").construct_document(node)
        if key[2:] in (("files",), ("env",)):
            return {name: value or "" for name, value in (merged | mapping).items()}
        return {name: value for name, value in (merged | mapping).items() if value is not None}

    try:
        node = yaml.compose(text, yaml.SafeLoader)
        return None if node is None else read(node, root)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise BadInput(f"{place(getattr(error, 'problem_mark', None))}: this is not valid YAML: {cause}") from error


def _as_key(name: str, within: Key) -> str:
    """Our own keys may be in any case. Names of the user's keep theirs."""
    return name if within == ("mcp_servers",) or within[2:3] in (("files",), ("env",), ("config",)) else name.lower()


def _place(places: dict[Key, str], key: Key) -> str:
    return next(places[key[:length]] for length in range(len(key), -1, -1) if key[:length] in places)


def _error(places: dict[Key, str], key: Key, cause: str) -> BadInput:
    return BadInput(f"{_place(places, key)}: {'.'.join(map(str, key))}: {cause}")


def _nearest(key: Key) -> str:
    """The nearest key of the same section, or else one of that name in another."""
    known = _keys(Campaign)
    section = key[:-1][:1]
    if tuple(str(key[-1]).split(".")) in known and "." in str(key[-1]):
        return f". In a file, write it as {str(key[-1]).replace('.', ': {', 1)}: ...}}"
    elsewhere = [f". Did you mean {'.'.join(other)}?" for other in known if other[-1] == key[-1]]
    return next(iter(elsewhere), "") or suggestion(
        str(key[-1]), (other[-1] for other in known if other[:-1] == section)
    )


def _keys(model: type[BaseModel]) -> list[tuple[str, ...]]:
    keys: list[tuple[str, ...]] = []
    for name, field in model.model_fields.items():
        keys.append((name,))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [(name, *inner) for inner in _keys(kind)]
    return keys
