"""Find the model that a user named: a hub name, a folder, or a run's folder for its latest weights."""

import json
import re
from dataclasses import replace
from pathlib import Path

from campaign.inputs import below, read_text
from campaign.ledger import Ledger
from trees.errors import BadInput
from trees.model_folder import ORIGIN_FILE, ModelFolder, Precision
from trees.shape import Shape
from trees.storage import fetched, is_there, location

DEFAULT_CONTEXT = 65536  # or the model's own limit, if that is less
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_model(name: str, folder: Path) -> Path | str:
    """A folder of weights, or else a hub name. Nothing is downloaded."""
    path = location(name) if "://" in name else below(folder, name).resolve()
    if Ledger(path).exists():
        checkpoints = Ledger(path).checkpoints
        if not checkpoints.steps():
            raise BadInput(f"the run in {path} has no checkpoint yet")
        return checkpoints.path(checkpoints.steps()[-1])
    if (path / "config.json").is_file():
        return path
    if path.exists() or not _HUB_NAME.fullmatch(name):
        raise BadInput(f"{path} is neither a model's folder, which has a config.json, nor a run's")
    return name


def fetch_model(
    source: Path | str,
    revision: str | None = None,
    context_length: int | None = None,
    precision: Precision = "auto",
    image_pixels: int | None = None,
) -> ModelFolder:
    if isinstance(source, str):
        path, name = _download(source, revision), source
    else:
        path = fetched(source)
        name = _read_json(path / ORIGIN_FILE)["name"] if is_there(path / ORIGIN_FILE) else ""
    config = _read_json(path / "config.json")
    limit = (config.get("text_config") or config).get("max_position_embeddings") or config.get("n_positions")
    if context_length and limit and context_length > limit:
        raise BadInput(f"context_length: {context_length} is more than the model's own limit of {limit}")
    return ModelFolder(
        path,
        context_length or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT),
        precision,
        name,
        Shape.of(config),
        "" if source == path else str(source),
        image_pixels,
    )


def on_this_node(model: ModelFolder, address: str) -> ModelFolder:
    if model.path.exists():
        return model
    if not model.origin:
        raise BadInput(f"model: the node {address} does not see {model.path}. Put it on a shared mount, or in s3://")
    remote = "://" in model.origin
    return replace(model, path=fetched(location(model.origin)) if remote else _download(model.origin, model.path.name))


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import constants, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)  # over 24 days, its client overflows
    wanted = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        cause = str(error).strip().splitlines()[0]
        raise BadInput(f"model: {name} is not a folder, and could not be had from the hub: {cause}") from error


def _read_json(path: Path) -> dict:
    try:
        return dict(json.loads(read_text(path, limit_mb=16)))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path}: not a JSON object: {error}") from error
