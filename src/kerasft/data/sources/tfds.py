"""Opens a split of a TensorFlow Datasets data set, without TensorFlow."""

from pathlib import Path
from typing import Any

from kerasft.data.sources import splits
from kerasft.data.sources.objects import Items
from kerasft.data.sources.parts import Source
from kerasft.errors import InputError, brief

PREFIX = "tfds://"


def is_built(folder: Path) -> bool:
    return (folder / "features.json").is_file() and (folder / "dataset_info.json").is_file()


def open_dataset(text: str, split: str | None) -> Source:
    """`text` is `tfds://name`, with `/config` and `:version` if wished, or a version's folder."""
    try:
        import tensorflow_datasets as tfds
    except ImportError:
        raise InputError(f'{text} needs TFDS. Run: pip install "kerasft[tfds]"') from None
    try:
        if text.startswith(PREFIX):
            builder = _prepared(tfds, text.removeprefix(PREFIX))
        else:
            builder = tfds.builder_from_directory(Path(text).expanduser())
        # TFDS has expressions of its own, such as train[:10%].
        if not split or split.isidentifier():
            split = splits.choose(text, list(builder.info.splits), split)
        items = builder.as_data_source(split=split)
    except InputError:
        raise
    except Exception as error:  # A builder is another author's code.
        raise InputError(
            f"TFDS cannot open {text} ({brief(error)}). Check the name and TFDS_DATA_DIR. Without "
            "TensorFlow, it must be built with --file_format=array_record or parquet."
        ) from None
    return Source(text, [Items(f"{text} ({split})", items)], split, is_files=False)


def _prepared(tfds: Any, name: str) -> Any:
    builder = tfds.builder(name, try_gcs=False)
    if not builder.is_prepared():
        builder.download_and_prepare(file_format="array_record")
    return builder
