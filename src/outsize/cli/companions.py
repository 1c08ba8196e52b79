"""The files that a model needs beside its weights and config: its tokenizer's and its processor's."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

_PATTERNS = [
    *("tokenizer*", "*vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*tokens*.json", "normalizer.json"),
    *("chat_template*", "additional_chat_templates/*", "*processor_config.json"),
]


def find_companions(name: str, revision: str | None) -> dict[Path, Path]:
    """Each file, by its path inside the model's folder."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        with disable_progress_bars():  # the files are small, and the bars would stay on the screen
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=_PATTERNS))
    return {path.relative_to(folder): path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()}


def copy_files(files: dict[Path, Path], folder: Path) -> None:
    """Through a rename, so that neither the source itself nor a file behind a link is written to."""
    for name, source in files.items():
        partial = folder / name.with_name(f".{name.name}.partial")
        partial.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, partial)
        partial.replace(folder / name)
