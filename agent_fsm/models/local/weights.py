"""From a model's spec to a GGUF file on disk: found, downloaded or converted. Everything here blocks."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from agent_fsm.core.errors import AgentError, ConfigurationError, MissingExtraError, ModelError
from agent_fsm.extras import needs_extra
lazy from agent_fsm.models.local.convert import QUANT, check_convertible, convert

DEFAULT_MODEL = "Qwen/Qwen3-1.7B-GGUF"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)(?<!\.gguf)(?::([\w.-]+))?", re.ASCII)
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_DAY = 86_400
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.\w+$)")
_SAFETENSORS = "model*.safetensors"
_DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def find_weights(spec: str) -> Path:
    """The GGUF file for a spec. A path that exists wins over a repository of the same name."""
    path = Path(spec).expanduser()
    try:
        if path.is_file():
            return path
        if path.is_dir():
            return _from_files(sorted(file.name for file in path.iterdir()), None, path.joinpath)
        if match := _REPOSITORY.fullmatch(spec):
            return _from_hub(match[1], match[2])
        raise ConfigurationError("there is no such file or folder, and it is not of the form OWNER/REPO[:QUANT]")
    except MissingExtraError:
        raise
    except AgentError as error:
        advice = f" For a small model, try local:{SMALL_MODEL}." if spec == DEFAULT_MODEL else ""
        raise type(error)(f"Can't load local:{spec}: {error}.{advice}") from error


def _from_hub(repository: str, quant: str | None) -> Path:
    with needs_extra("local"):
        import huggingface_hub as hub
        from huggingface_hub import constants
        from huggingface_hub.errors import LocalEntryNotFoundError

    # The client passes this to the system's poll, which overflows at 25 days. People set more to mean "never".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)

    # The cache comes first, whichever program filled it. It may hold only a part of the repository.
    with suppress(LocalEntryNotFoundError, ConfigurationError):
        snapshot = Path(hub.snapshot_download(repository, local_files_only=True, ignore_patterns="*"))
        cached = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        return _from_files(sorted(cached), quant, snapshot.joinpath)

    def fetch(name: str) -> Path:
        with _downloading():  # One at a time: snapshot_download's threads would hold up an exit.
            return Path(hub.hf_hub_download(repository, name))

    with _downloading():
        files = sorted(hub.list_repo_files(repository))
    return _from_files(files, quant, fetch)


@contextmanager
def _downloading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise ModelError(f"the download from Hugging Face failed ({reason})") from error


def _from_files(files: list[str], quant: str | None, fetch: Callable[[str], Path]) -> Path:
    """Choose among the files of a folder or repository, and fetch only those that are needed."""
    builds: dict[str, list[str]] = {}
    for name in files:
        if name.endswith(".gguf") and "mmproj" not in name:
            builds.setdefault(_SHARD.sub("", name).removesuffix(".gguf"), []).append(name)
    if builds:
        shards = _all_shards(builds[_choose(builds, quant)])
        first, *_ = map(fetch, shards)  # llama.cpp finds the others by itself.
        return first
    tensors = [name for name in files if fnmatch(name, _SAFETENSORS)]
    if not tensors or not set(_DESCRIPTIONS[:3]) <= set(files):
        raise ConfigurationError(f"it has no .gguf file, nor {_SAFETENSORS} with {', '.join(_DESCRIPTIONS[:3])}")
    if quant:
        raise ConfigurationError(f"it has no GGUF builds to choose from, so leave out ':{quant}'")

    sources = [fetch(name) for name in _DESCRIPTIONS if name in files]
    folder = sources[0].parent
    check_convertible(folder)
    sources += map(fetch, _all_shards(tensors))
    versions = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    converted = _cache_folder() / f"{hashlib.sha256(repr(versions).encode()).hexdigest()[:24]}-{QUANT.name}.gguf"
    if not converted.is_file():
        with _atomically(converted) as draft:
            convert(folder, draft)
    return converted


def _all_shards(names: list[str]) -> list[str]:
    """Refuse weights that lack a shard, as they do after a download that was cut off."""
    if (shard := _SHARD.search(names[0])) and len(names) < int(shard[1]):
        raise ConfigurationError(f"it has only {len(names)} of the {int(shard[1])} shards that go with {names[0]}")
    return names


def _choose(builds: Iterable[str], quant: str | None) -> str:
    names = sorted(builds, key=len)
    for wanted in [quant] if quant else _PREFERRED_QUANTS:
        for name in names:
            if re.search(rf"(^|[-._/]){re.escape(wanted)}$", name, re.IGNORECASE):
                return name
    if len(names) == 1 and not quant:
        return names[0]
    problem = f"it has no {quant} build" if quant else "it has several builds"
    raise ConfigurationError(f"{problem}. Name one of these, by :QUANT or by its path: {', '.join(names)}")


def _cache_folder() -> Path:
    with needs_extra("local"):
        from huggingface_hub import cached_assets_path
    return cached_assets_path("agent_fsm")


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    """A path to write, which becomes the target only once it is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
