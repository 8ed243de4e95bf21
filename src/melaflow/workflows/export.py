"""`melaflow export`: writes a model as ONNX, with an example script and a model card."""

import tempfile
from pathlib import Path

from melaflow import events
from melaflow.errors import Refusal
from melaflow.evaluation.records import Metrics
from melaflow.model.onnx_export import write_onnx
from melaflow.model.storage import load_model
from melaflow.registry.anchor import read_training_split
from melaflow.registry.runs import Run, fetch_model
from melaflow.report.model_card import render_model_card
from melaflow.report.page import render_template
from melaflow.store.protected_paths import refuse_protected_path


def export_run(run: Run, directory: Path) -> None:
    refuse_protected_path(directory, "--out")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise Refusal(f"{directory} is not an empty directory. Choose another --out.")
    network, description = load_model(fetch_model(run))
    metrics = run.read_record(Metrics, "metrics.json")
    splits = [run.read_table("split.parquet")]
    if metrics.adaptation:
        splits.append(read_training_split(run))
    card = render_model_card(description, run.name, metrics, splits)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as staging:
        with events.track_progress("Converting to ONNX", None):
            write_onnx(network, description, Path(staging, "model.onnx"))
        Path(staging, "example.py").write_text(render_template("example.py.txt"), "utf-8")
        Path(staging, "MODEL_CARD.md").write_text(card, "utf-8")
        for file in list(Path(staging).iterdir()):
            file.replace(directory / file.name)
    events.emit_note(f"Wrote model.onnx, example.py and MODEL_CARD.md to {directory}.")
