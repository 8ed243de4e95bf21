"""The summary of a store that `melaflow runs` prints."""

from contextlib import suppress
from datetime import datetime

from melaflow import events
from melaflow.evaluation.records import Metrics
from melaflow.records import Decision, JsonModel, NewerFormat, UnreadableRecord
from melaflow.registry import runs
from melaflow.registry.history import recover_history
from melaflow.registry.records import Promotion
from melaflow.report import formatting, tables
from melaflow.store import Store

_STATUS_BY_VERDICT = {"promoted": "promotion pending", "held": "held back"}


class Damage(JsonModel):
    kind: str
    message: str


class RunSummary(JsonModel):
    """`auc`, `sensitivity` and `specificity` are the final model's, on the run's test images."""

    run: str
    published: str
    status: str
    decision: Decision | None
    split_by: str
    synthetic: bool
    test_images: int
    auc: float | None
    sensitivity: float | None
    specificity: float | None
    report: str


class Overview(JsonModel):
    """The output of `melaflow runs --json`."""

    champion: str | None
    held: bool
    damage: Damage | None
    history: list[Promotion]
    runs: list[RunSummary]

    def build_table(self) -> tables.Table:
        table = tables.Table(["Run", "Published", "AUC", "Sens.", "Spec.", "Status"], [])
        for run in self.runs:
            date = f"{datetime.fromisoformat(run.published).astimezone():%Y-%m-%d}"
            figures = map(formatting.format_number, (run.auc, run.sensitivity, run.specificity))
            split = "split by image" * (run.split_by == "image")
            status = ", ".join(filter(None, [run.status, split, "synthetic" * run.synthetic]))
            table.rows.append([run.run, date, *figures, status])
        return table


def build_overview(store: Store) -> Overview:
    damage = _find_damage(store)
    if damage and damage.kind.startswith("pointer_"):
        pointer, history = None, recover_history(store, runs.read_manifests(store))
    else:
        pointer, _ = runs.read_pointer(store)
        history = pointer.history if pointer else []
    champion, held = (pointer.run, pointer.held) if pointer else (None, False)
    overview = Overview(champion=champion, held=held, damage=damage, history=history, runs=[])
    for run in runs.list_runs(store):
        try:
            overview.runs.append(_summarize_run(run, overview))
        except UnreadableRecord as refusal:
            events.emit_note(str(refusal))
    return overview


def _find_damage(store: Store) -> Damage | None:
    try:
        with suppress(NewerFormat):
            runs.verify_champion(store)
    except UnreadableRecord as error:
        kind = "champion_missing" if isinstance(error, runs.MissingChampion) else "champion_damaged"
        if isinstance(error, runs.DamagedPointer):
            kind = "pointer_missing" if error.version is None else "pointer_damaged"
        return Damage(kind=kind, message=str(error))
    return None


def _summarize_run(run: runs.Run, overview: Overview) -> RunSummary:
    status = _STATUS_BY_VERDICT.get(run.manifest.verdict, run.manifest.verdict)
    if run.name == overview.champion:
        status = "champion" + ", held" * overview.held + ", damaged" * bool(overview.damage)
    elif any(entry.run == run.name for entry in overview.history):
        status = "former champion"
    metrics = run.read_record(Metrics, "metrics.json")
    return RunSummary(
        run=run.name,
        published=run.manifest.published.isoformat(timespec="seconds"),
        status=status,
        decision=run.manifest.decision,
        split_by=run.read_parameters().settings["split_by"],
        synthetic=metrics.model.synthetic,
        test_images=metrics.images,
        **{name: metrics.final[name] for name in formatting.HEADLINE},
        report=run.locate("report.html"),
    )
