"""The model that answers requests, which follows the store's default run."""

import logging
import time

import numpy as np

from melaflow.model.scoring import Model
from melaflow.registry import runs
from melaflow.store import Store
from melaflow.workflows.loading import load_run_model

logger = logging.getLogger("melaflow.serve")

# Loading reads and hashes all weights, which would take the scoring's CPU if each poll repeated it.
RELOAD_DELAY_SECONDS = 30.0


class ServedModel:
    """`model` is replaced only by one that has loaded and scored, so it is always usable.

    `stale_cause` is blank while `model` is known to be the store's default run.
    """

    model: Model
    _run: runs.Run
    _attempted_run: runs.Run
    _attempted_at: float

    def __init__(self, store: Store, run_name: str | None) -> None:
        self._store, self.follows_store, self.stale_cause = store, not run_name, ""
        self._load_run(runs.resolve_run(store, run_name))

    def refresh_model(self) -> None:
        try:
            run = runs.resolve_run(self._store)
            if run != self._run:
                is_retry = run == self._attempted_run
                if is_retry and time.monotonic() < self._attempted_at + RELOAD_DELAY_SECONDS:
                    return
                self._load_run(run)
            elif self.stale_cause:
                logger.info("The run %s is up to date again.", run.name)
            self._attempted_run, self.stale_cause = run, ""
        except Exception as error:
            cause = str(error) or repr(error)
            if cause != self.stale_cause:
                logger.error("Still serving %s. %s", self._run.name, cause)
            self.stale_cause = cause

    def _load_run(self, run: runs.Run) -> None:
        self._attempted_run, self._attempted_at = run, time.monotonic()
        is_latest = self.follows_store and runs.open_champion(self._store) is None
        model = load_run_model(run)
        # The first batch is slow, since oneDNN and cuDNN choose their kernels in it.
        pixels = np.zeros((1, model.image_size, model.image_size, 3), np.uint8)
        model.score(pixels, final_only=True)
        self.model, self._run = model, run
        caveat = ", which was trained on synthetic images" if model.description.synthetic else ""
        logger.info("Serving the run %s%s.", run.name, caveat)
        if is_latest:
            logger.warning("There is no champion, so each new run will replace this one.")
