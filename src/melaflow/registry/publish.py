"""The only writer of runs: the gate, then the report, then the run, and the pointer last."""

import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd

from melaflow.dataset import provenance
from melaflow.dataset.folds import OUT_OF_FOLD_FILE
from melaflow.dataset.partition import Partition
from melaflow.dataset.summary import DataSummary
from melaflow.errors import Refusal
from melaflow.evaluation.stored import GALLERY_FILE
from melaflow.form import AdaptationSettings, Settings
from melaflow.model.description import ModelDescription
from melaflow.model.predictions import join_final
from melaflow.records import Decision, RunParameters
from melaflow.registry.anchor import ANCHOR_FILE, read_anchor
from melaflow.registry.baseline import load_baseline
from melaflow.registry.gate import decide_promotion
from melaflow.registry.keys import get_key_id, get_or_create_key, read_keys
from melaflow.registry.promotion import lock_registry
from melaflow.registry.records import Manifest
from melaflow.registry.runs import (
    Run,
    generate_run_name,
    list_runs,
    read_pointer,
    refuse_name_in_use,
)
from melaflow.report.run import render_run_report
from melaflow.settings import refuse_promotion_by_image
from melaflow.store import DirectoryStore, Store, open_store
from melaflow.version import compute_file_digest


@dataclass(frozen=True)
class PublishResult:
    """`decision` is None unless `promote` was on."""

    run: str
    report_html: str
    report_location: str
    decision: Decision | None


def publish_run(
    *,
    parameters: RunParameters,
    job_id: str,
    model: Path,
    test: Path,
    evaluation: Path,
    record: Path,
) -> PublishResult:
    """Write the run that `parameters` describes. A job that is in the store already is returned."""
    settings = (AdaptationSettings if parameters.parent else Settings).parse(parameters.settings)
    store = open_store(settings.store)
    with lock_registry(store) as writer, tempfile.TemporaryDirectory() as directory:
        earlier = list_runs(store)
        name = next((run.name for run in earlier if run.manifest.job_id == job_id), None)
        if name is None:
            name = settings.run_name or generate_run_name()
            refuse_name_in_use(store, name)
            decision = _run_gate(store, settings, test, evaluation) if settings.promote else None
            data = DataSummary.from_bytes((record / "data.json").read_bytes(), "data.json")
            pointer, _ = read_pointer(store)
            report = render_run_report(
                evaluation,
                run=name,
                parameters=parameters,
                data=data,
                decision=decision,
                champion=pointer.run if pointer else None,
            )
            staged = DirectoryStore(Path(directory))
            staged.write("report.html", report.encode())
            staged.write("parameters.json", parameters.to_bytes())
            _write_pseudonymized(staged, store, parameters.anchor, model, evaluation, record)
            files = {
                "data.json": record / "data.json",
                **{file: evaluation / file for file in ("metrics.json", "predictions.parquet")},
                GALLERY_FILE: evaluation / GALLERY_FILE,
                **{f"model/{file}": model / file for file in DirectoryStore(model).list()},
                **{file: staged.get_path(file) for file in staged.list()},
            }
            digests = {file: compute_file_digest(path) for file, path in files.items()}
            # The time orders the runs, so it must increase even if this node's clock is behind.
            floors = (run.manifest.published + timedelta(microseconds=1) for run in earlier)
            time = max([datetime.now(UTC), *floors])
            manifest = Manifest(job_id=job_id, published=time, decision=decision, files=digests)
            staged.write(Manifest.FILE, manifest.to_bytes())
            files[Manifest.FILE] = staged.get_path(Manifest.FILE)
            writer.add_directory(f"runs/{name}", files, marker=Manifest.FILE)
        run = Run.open(store, name)
        report = run.read("report.html").decode()
        return PublishResult(name, report, run.locate("report.html"), run.manifest.decision)


def _write_pseudonymized(
    staged: DirectoryStore, store: Store, anchor: str, model: Path, evaluation: Path, record: Path
) -> None:
    """Write each file of a run that has links or group names, hashed with a key of `store`."""
    seen = provenance.TrainingProvenance.load(record / provenance.FILE)
    # An adapted run's provenance includes its parent's, whose links keep their keys.
    keys = read_keys(store)
    key = next((keys[i] for i in seen.key_ids if i in keys), None) or get_or_create_key(store)
    key_ids = tuple(dict.fromkeys([*seen.key_ids, get_key_id(key)]))
    split = provenance.pseudonymize(pd.read_parquet(record / "split.parquet"), key)
    cases = pd.read_parquet(evaluation / "cases.parquet")
    groups = cases["image_id"].map(split.set_index("image_id")["group"])
    tables = {"split.parquet": split, "cases.parquet": cases.assign(group=groups)}
    if (anchor_table := read_anchor(anchor)) is not None:
        tables[ANCHOR_FILE] = provenance.pseudonymize(anchor_table, key)
    if (evaluation / OUT_OF_FOLD_FILE).exists():
        columns = ["image_id", "content_hash", "label", "probability", "flagged"]
        tables[OUT_OF_FOLD_FILE] = pd.read_parquet(evaluation / OUT_OF_FOLD_FILE, columns=columns)
    for name, table in tables.items():
        staged.write(name, table.to_parquet(index=False))

    table = provenance.pseudonymize(seen.table, key)
    file = staged.get_path(f"model/{provenance.FILE}")
    file.parent.mkdir()
    provenance.TrainingProvenance.from_tables(table, key_ids=key_ids).save(file)
    description = ModelDescription.from_bytes((model / "model.json").read_bytes(), str(model))
    description.sha256[provenance.FILE] = compute_file_digest(file)
    staged.write("model/model.json", description.to_bytes())


def _run_gate(store: Store, settings: Settings, test: Path, evaluation: Path) -> Decision:
    try:
        refuse_promotion_by_image(settings.split_by)
    except Refusal as refusal:  # The run is still published.
        return Decision(verdict="rejected", reason=str(refusal))
    partition = Partition.open(test)
    predictions = pd.read_parquet(evaluation / "predictions.parquet")
    cases = join_final(partition.table, predictions)
    champion = load_baseline(store, partition)
    if isinstance(settings, AdaptationSettings):
        return decide_promotion(cases, champion, settings, "cross-validated images")
    decision = decide_promotion(cases, champion, settings)
    if decision.verdict == "inconclusive" and settings.folds > 1:
        # Only the counts have been looked at, so the second attempt is no second chance.
        out_of_fold = pd.read_parquet(evaluation / OUT_OF_FOLD_FILE)
        cases = pd.concat([cases, out_of_fold], join="inner", ignore_index=True)
        return decide_promotion(cases, champion, settings, "test and out-of-fold images")
    return decision
