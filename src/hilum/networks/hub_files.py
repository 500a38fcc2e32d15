"""Locating a published model's files, on the model hub or in a directory. No code file is ever fetched."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

from hilum.networks.presets import Preset, find_preset, load_presets
from hilum.utils.errors import Refusal, summarize_exception
from hilum.utils.logging import logger

HUB_PREFIX = "hf-hub:"
HUB_CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
MODEL_CARD_FILE = "README.md"
SOURCE_FILE = "hilum-source.json"  # `hilum download` records the repository's id in it
SHARD_INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_FILES = ("model.safetensors", SHARD_INDEX_FILE, "pytorch_model.bin")
WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


class Repository(ABC):
    """The files of one published model. `str` gives its name for messages."""

    @abstractmethod
    def find_file(self, *names: str) -> Path | None:
        """Return the local path of one of `names`, or None if the repository has none. Earlier names are preferred.

        Raises:
            Refusal: The repository cannot be reached.
        """

    def find_optional_file(self, name: str) -> Path | None:
        """As `find_file`, but an unreachable file counts as absent."""
        try:
            return self.find_file(name)
        except Refusal:
            return None

    def require_file(self, *names: str) -> Path:
        """As `find_file`, but an absent file is refused."""
        path = self.find_file(*names)
        if path is None:
            raise Refusal(f"{self} has no {' or '.join(names)}. Give a complete timm or transformers model.")
        return path


@dataclass(frozen=True)
class LocalRepository(Repository):
    """A directory in the hub's layout."""

    directory: Path

    def __str__(self) -> str:
        return str(self.directory)

    def find_file(self, *names: str) -> Path | None:
        return next((self.directory / name for name in names if (self.directory / name).is_file()), None)

    def identify_model(self, architecture: str | None) -> tuple[str | None, Preset | None]:
        """Return the hub id that `hilum download` recorded, and the preset of that id, `architecture` or the path."""
        hub_id = str(read_json_object(self.find_file(SOURCE_FILE)).get("repository", ""))
        if hub_id:
            return hub_id, find_preset(hub_id.partition("@")[0])
        # `git clone` names the directory after the repository. The hub's cache uses models--OWNER--NAME/snapshots/HASH.
        directory = self.directory.absolute()
        if directory.parent.name == "snapshots":
            directory = directory.parents[1]
        return None, find_preset(architecture or "") or find_preset(directory.name.rpartition("--")[2])


@dataclass(frozen=True)
class HubRepository(Repository):
    """A repository on the hub, as `OWNER/NAME` or `OWNER/NAME@REVISION`. Cached files need no connection."""

    hub_id: str

    def __str__(self) -> str:
        return self.hub_id

    def find_file(self, *names: str) -> Path | None:
        repository_id, _, revision = self.hub_id.partition("@")
        try:
            entries = {name: try_to_load_from_cache(repository_id, name, revision=revision or None) for name in names}
            for entry in entries.values():
                if isinstance(entry, str):
                    return Path(entry)
            # Any other entry but None records that the hub has no such file.
            uncached_names = [name for name, entry in entries.items() if entry is None]
            return _download_first_file(repository_id, revision or None, uncached_names)
        except Exception as error:  # each HTTP library has its own error types
            raise self._create_download_error(error) from None

    def _create_download_error(self, error: Exception) -> Refusal:
        repository_id = self.hub_id.partition("@")[0]
        preset = find_preset(repository_id)
        access_steps = (
            f"Request access at https://huggingface.co/{repository_id}, and once it is granted, log in with "
            "`hf auth login` or set HF_TOKEN."
        )
        if isinstance(error, GatedRepoError):
            return Refusal(f"The backbone {repository_id} is gated, and this machine has no access. {access_steps}")
        is_unreachable = isinstance(error, LocalEntryNotFoundError)
        reason = "the hub did not serve it" if is_unreachable else summarize_exception(error)
        hint = f"It is gated. {access_steps}" if preset and preset.is_gated else "Check its name and the connection."
        return Refusal(
            f"The backbone {self} cannot be downloaded ({reason}). {hint} If this machine has no "
            f"internet, run `hilum download {self} --to DIR` on one that has, and give --backbone the directory "
            "that it prints."
        )


def _download_first_file(repository_id: str, revision: str | None, names: Sequence[str]) -> Path | None:
    for name in names:
        try:
            path = Path(hf_hub_download(repository_id, name, revision=revision))
        except LocalEntryNotFoundError:  # the hub did not answer, so the file may exist
            raise
        except EntryNotFoundError:
            continue
        logger.info(f"Downloaded {name} of {repository_id}")
        return path
    return None


def get_download_name(hub_id: str) -> str:
    """Return the name of the subdirectory in which `hilum download` puts a repository."""
    return hub_id.replace("/", "--")


def parse_hub_id(value: str) -> str | None:
    """Return the repository that `value` names. A local path, even a mistyped one, is not sent to the hub."""
    if value.startswith((HUB_PREFIX, "hf_hub:")):
        hub_id = value[len(HUB_PREFIX) :]
        if not HUB_ID_PATTERN.fullmatch(hub_id):
            raise Refusal(f"{value} is not a hub id. Write {HUB_PREFIX}OWNER/NAME.")
        return hub_id
    path = Path(value)
    preset = load_presets().get(value.casefold())
    if preset:
        return None if has_model_files(path) else preset.repository
    is_hub_id = HUB_ID_PATTERN.fullmatch(value) and path.suffix not in WEIGHTS_SUFFIXES
    return value if is_hub_id and not value.startswith("timm/") and not Path(path.parts[0]).exists() else None


def has_model_files(directory: Path) -> bool:
    """Return whether a directory is in the hub's layout."""
    names = [HUB_CONFIG_FILE, SOURCE_FILE, *WEIGHTS_FILES]
    names += [preset.weights_file for preset in load_presets().values() if preset.weights_file]
    return LocalRepository(directory).find_file(*names) is not None


def read_json_object(path: Path | None) -> dict[str, Any]:
    """Read a config file. None gives an empty config.

    Raises:
        Refusal: The file is not a JSON object.
    """
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"{path} is not a network's config ({summarize_exception(error)}). Fix it, or move it.") from None


def list_shard_names(index_path: Path) -> list[str]:
    """Return the names of the weights files that a shard index lists, all of which are beside it."""
    weight_map = read_json_object(index_path).get("weight_map")
    names = sorted({str(name) for name in weight_map.values()}) if isinstance(weight_map, dict) else []
    if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        raise Refusal(f"{index_path}: weight_map does not list safetensors files beside it. Download the model again.")
    return names
