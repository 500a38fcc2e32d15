"""`embed`: write one feature vector per image, and a page that plots them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hilum.api.common.embeddings import EmbeddedImage, Embeddings, embed_with_model
from hilum.api.common.inputs import InputOptions, Inputs, collect_inputs
from hilum.api.common.tables import FAILURES_FILE
from hilum.api.model import DEVICES, load
from hilum.inference.model_directory import CONFIG_FILE
from hilum.io.image_source import ImageSource
from hilum.io.tables import write_table
from hilum.outputs.overlays import encode_jpeg
from hilum.outputs.projection_page import ProjectedPoint, project_vectors, write_projection_page
from hilum.tasks.base import InputType
from hilum.utils.atomic_write import atomic_write, write_bytes
from hilum.utils.errors import Failure, Refusal, unknown_name_error
from hilum.utils.hashing import compute_hash
from hilum.utils.output_directory import open_output_directory
from hilum.utils.worker_pool import WorkerPool

PAGE_FILE = "index.html"
_VECTORS_FILE = "embeddings.npy"
_TABLE_FILE = "embeddings.csv"
_SIZE_RANGE = range(32, 2049)


class _Embedder(NamedTuple):
    """What `embed` needs of a stored model or a backbone."""

    title: str
    id: str
    input_type: InputType
    worker_pool: WorkerPool
    embed_sources: Callable[[Sequence[ImageSource]], Iterator[EmbeddedImage | Failure]]


def embed(
    run: str | os.PathLike[str],
    inputs: Inputs,
    out: str | os.PathLike[str],
    *,
    size: int | None = None,
    table_only: bool = False,
    mpp: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    channels: Sequence[str | int] = (),
    force_mpp: float | None = None,
) -> Embeddings:
    """Write embeddings.npy, with one row per row of embeddings.csv, and a page of their 2D projection.

    For embeddings in memory, use `load(run).embed`.

    Args:
        run: A run, the model directory inside it, or anything else that `train` takes as `backbone`.
        inputs: A file, a directory, a table of images, a DataFrame or an array, or a list of those.
        out: The output directory.
        size: The side of a backbone's input, in pixels. The default is its publisher's.
        table_only: Write no pictures and no page.
        mpp: Microns per pixel of slides that do not state it.
        device: `auto`, `cpu`, `cuda` or `mps`.
        overwrite: Replace the results of another job in `out`.
        columns: A table's column name for each role, where it is not a standard one.
        encoding: The encoding of table files, if it is not UTF-8.
        sheet: The worksheet of an xlsx table.
        channels: The channels of multichannel images, by name or index. The default is the model's own.
        force_mpp: Microns per pixel that override each slide's own.

    Raises:
        Refusal: The job cannot run, or no input can be read. Otherwise such an input is only listed in `failures`.
    """
    is_run = any(Path(run, name).is_file() for name in (CONFIG_FILE, f"model/{CONFIG_FILE}"))
    embedder = _open_run(Path(run), size, device) if is_run else _open_backbone(run, size, device)
    input_options = InputOptions(
        columns=columns or {}, encoding=encoding, sheet=sheet, channels=channels, mpp=mpp, force_mpp=force_mpp
    )
    items = collect_inputs(inputs, input_options, embedder.input_type)
    sources = [item.source for item in items]
    job_id = compute_hash(embedder.id, [source.get_version() for source in sources])
    names = [_VECTORS_FILE, _TABLE_FILE, FAILURES_FILE, *([] if table_only else [PAGE_FILE])]

    with open_output_directory(Path(out), "embed", job_id, names, overwrite, incremental=False) as output:
        output.validate_inputs(source.content for source in sources if isinstance(source.content, Path))
        with embedder.worker_pool:
            results = list(_write_previews(embedder.embed_sources(sources), None if table_only else output.staging))
        embeddings = Embeddings.from_results(results)
        if not len(embeddings):
            reason = "{}: {}".format(*embeddings.failures[0]) if embeddings.failures else "there are no inputs"
            raise Refusal(f"No input could be embedded ({reason}).")
        coordinates, variance_fractions = project_vectors(embeddings.vectors)
        rows = [row + point for row, point in zip(embeddings.rows, coordinates.round(4).tolist(), strict=True)]
        embeddings = replace(embeddings, columns=[*embeddings.columns, "component_1", "component_2"], rows=rows)
        _write_tables(output.staging, embeddings)
        if not table_only:
            metadata = {id(item.source): item.metadata for item in items}
            images = [result for result in results if isinstance(result, EmbeddedImage)]
            points = [_create_point(index, image, metadata[id(image.source)]) for index, image in enumerate(images)]
            write_projection_page(
                output.staging / PAGE_FILE,
                points,
                coordinates,
                variance_fractions,
                model_title=embedder.title,
                failure_count=len(embeddings.failures),
            )
    return embeddings


def _open_run(run_directory: Path, size: int | None, device: str) -> _Embedder:
    if size is not None:
        raise Refusal(f"{run_directory} is a trained model, which has its own input size. Leave out --size.")
    model = load(run_directory, device)
    embed_sources = partial(embed_with_model, model, model.task, include_previews=True)
    title = f"a {model.task.name} model"
    return _Embedder(title, model.config.compute_id(), model.task.input_type, model.worker_pool, embed_sources)


def _open_backbone(backbone: str | os.PathLike[str], size: int | None, device: str) -> _Embedder:
    from hilum.api.common.backbone_embedder import BackboneEmbedder
    from hilum.networks.pretrained_weights import resolve_backbone
    from hilum.tasks.registry import get_task

    if device not in DEVICES:
        raise unknown_name_error("device", device, DEVICES)
    if size is not None and size not in _SIZE_RANGE:
        raise Refusal(f"--size must be from {_SIZE_RANGE[0]} to {_SIZE_RANGE[-1]}, not {size}.")
    default_name = get_task("findings").get_recipe("default").default_backbone or ""
    weights = resolve_backbone(os.fspath(backbone), default_name)
    embedder, pool = BackboneEmbedder(weights, size, device), WorkerPool()
    title = f"{weights.name} at {embedder.size} px (licence: {weights.licence})"
    embedder_id = compute_hash(weights.name, weights.digest, embedder.size)
    return _Embedder(title, embedder_id, InputType.IMAGE, pool, partial(embedder.embed_sources, pool=pool))


def _get_picture_name(row_index: int) -> str:
    return f"pictures/embedding-{row_index + 1:06}.jpg"


def _write_previews(
    results: Iterable[EmbeddedImage | Failure], directory: Path | None
) -> Iterator[EmbeddedImage | Failure]:
    """Write each preview if there is a `directory`, and yield its result without it, so that memory stays bounded."""
    row_index = 0
    for result in results:
        if isinstance(result, Failure):
            yield result
        elif not np.isfinite(result.vector).all():
            yield Failure(result.source.name, "its embedding is not finite")
        else:
            if directory and result.preview is not None:
                write_bytes(directory / _get_picture_name(row_index), encode_jpeg(result.preview))
            row_index += 1
            yield result._replace(preview=None)


def _write_tables(directory: Path, embeddings: Embeddings) -> None:
    with atomic_write(directory / _VECTORS_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, embeddings.vectors)
    write_table(directory / _TABLE_FILE, embeddings.columns, embeddings.rows)
    write_table(directory / FAILURES_FILE, Failure._fields, embeddings.failures)


def _create_point(row_index: int, image: EmbeddedImage, metadata: Mapping[str, str]) -> ProjectedPoint:
    source = image.source
    attributes = {"directory": source.content.parent.name} if isinstance(source.content, Path) else {}
    attributes |= metadata
    if image.unfamiliar is not None:
        attributes["unfamiliar"] = "yes" if image.unfamiliar else "no"
    title = source.name
    if source.crop:
        title += f", row {source.row}"
    if image.frame:
        title += f", frame {image.frame}"
    return ProjectedPoint(title, _get_picture_name(row_index), attributes)
