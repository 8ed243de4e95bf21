"""The run that is adapted, as the steps find it."""

import hashlib

from melaflow.errors import Refusal
from melaflow.registry.runs import Run, open_run
from melaflow.store import open_store
from melaflow.workflows.jobs import ParentReference


def create_reference(store_location: str, run: Run) -> ParentReference:
    digest = hashlib.sha256(repr(sorted(run.manifest.files.items())).encode()).hexdigest()
    return ParentReference(store=store_location, run=run.name, digest=digest)


def open_parent(reference: ParentReference) -> Run:
    run = open_run(open_store(reference.store), reference.run)
    if create_reference(reference.store, run) != reference:
        raise Refusal(f"The run {run.name} was replaced after the check step. Start again.")
    return run
