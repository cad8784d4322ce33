"""The benchmarks that have a name, and where their files are."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import ReflctrlError, first_line

Split = Literal["train", "test"]

NAMES = "gsm8k, math500, aime24 or mmlu:SUBJECT"
_NAME = re.compile(r"gsm8k(?::train)?|math500|aime24|mmlu:[a-z_]+")


class _Source(NamedTuple):
    repository: str
    file: str
    local: str  # the file's place in a folder of benchmarks


def benchmark_name(data: str, split: Split) -> str | None:
    """None if `data` names no benchmark. Only GSM8K has training questions."""
    if not _NAME.fullmatch(data):
        return None
    return "gsm8k:train" if (data, split) == ("gsm8k", "train") else data


def benchmark_file(name: str, folder: Path | None = None) -> Path:
    """From `folder`, or else from the hub."""
    source = _source(name)
    if folder:
        return folder / source.local
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(source.repository, source.file, repo_type="dataset"))
    except errors.RemoteEntryNotFoundError as error:
        raise ReflctrlError(
            f"there is no {name}: {source.repository} lacks {source.file}"
        ) from error
    except (OSError, errors.EntryNotFoundError) as error:
        raise ReflctrlError(
            f"cannot get {name} from the hub dataset {source.repository}, so pass a file instead "
            f"({first_line(error)})"
        ) from error


def _source(name: str) -> _Source:
    match name.split(":"):
        case ["gsm8k", *train]:
            split = "train" if train else "test"
            file = f"main/{split}-00000-of-00001.parquet"
            return _Source("openai/gsm8k", file, f"gsm8k/{split}.jsonl")
        case ["mmlu", subject]:
            file = f"{subject}/test-00000-of-00001.parquet"
            return _Source("cais/mmlu", file, f"mmlu/{subject}_test.csv")
        case ["math500"]:
            return _Source("HuggingFaceH4/MATH-500", "test.jsonl", "math500/test.jsonl")
        case _:
            file = "data/train-00000-of-00001.parquet"
            return _Source("HuggingFaceH4/aime_2024", file, "aime24/test.jsonl")
