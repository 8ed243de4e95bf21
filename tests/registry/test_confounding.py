"""A real network that can learn nothing but which clinic an image comes from."""

import numpy as np
import pandas as pd
from PIL import Image

from melaflow.evaluation.records import Metrics
from melaflow.registry.runs import open_champion, resolve_run
from melaflow.settings import GateSettings
from melaflow.sources.synthetic import generate_dataset
from tests.registry.conftest import train_job

CLINICS = {"referral": (0.92, [1.0, 0.7, 0.6]), "screening": (0.05, [0.7, 0.9, 1.0])}


def test_random_labels_in_two_clinics_of_different_tint_win_no_promotion(tmp_path, directory_store):
    random = np.random.default_rng(0)
    for seed, (name, (prevalence, tint)) in enumerate(CLINICS.items()):
        directory = tmp_path / "data" / name
        generate_dataset(directory, lesions=200, seed=seed)
        for file in (directory / "images").iterdir():
            Image.fromarray((np.asarray(Image.open(file)) * tint).astype(np.uint8)).save(file)
        table = pd.read_csv(directory / "metadata.csv")
        is_melanoma = random.random(200)[pd.factorize(table["lesion_id"])[0]] < prevalence
        table = table[["image_id", "lesion_id"]].assign(dx=np.where(is_melanoma, "mel", "nv"))
        table.to_csv(directory / "metadata.csv", index=False)

    defaults = GateSettings(promote=True).model_dump()
    decision = (
        train_job(tmp_path / "job", tmp_path / "data", **defaults)
        .publish(directory_store, "a")
        .decision
    )
    pooled = resolve_run(directory_store, "a").read_record(Metrics, "metrics.json").final["auc"]
    assert pooled > defaults["min_auc"]
    assert decision.verdict == "rejected"
    assert "AUC within sources" in decision.reason
    assert open_champion(directory_store) is None
