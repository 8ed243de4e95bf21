"""From the listed files to train, validation and test."""

from kfp.dsl import Artifact, Dataset, Input, Output

from melaflow.components.definition import component
from melaflow.components.runtime import get_directory, run_step, write_placeholder
from melaflow.workflows.jobs import IngestJob, SplitJob


@component
def ingest(job: str, dataset: Output[Dataset]) -> None:
    """Decodes the files that check listed into one table and a few large arrays."""
    if job == "null":
        write_placeholder(dataset)
        return
    parsed = IngestJob.model_validate_json(job)
    with run_step(parsed.step, outputs=[dataset]):
        from melaflow.dataset.decode_cache import DecodeCache
        from melaflow.dataset.ingest import ingest_listing
        from melaflow.workflows.plan import read_listing

        cache = DecodeCache(parsed.code, parsed.settings.image_size, dataset.uri)
        ingest_listing(read_listing(parsed.listing), parsed.settings, get_directory(dataset), cache)


@component
def split(
    job: str,
    dataset: Input[Dataset],
    train: Output[Dataset],
    validation: Output[Dataset],
    test: Output[Dataset],
    mask_source: Output[Dataset],
    record: Output[Artifact],
) -> None:
    """Splits class by class, in whole lesions and patients."""
    parsed = SplitJob.model_validate_json(job)
    with run_step("split", [dataset], [train, validation, test, mask_source, record]):
        from melaflow.dataset.split import split_dataset
        from melaflow.registry.anchor import read_anchor

        split_dataset(
            get_directory(dataset),
            parsed.settings,
            read_anchor(parsed.anchor),
            train=get_directory(train),
            validation=get_directory(validation),
            test=get_directory(test),
            mask_source=get_directory(mask_source),
            record=get_directory(record),
        )
