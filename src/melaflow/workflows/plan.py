"""The check step: validates all that can be known before a GPU is requested, and plans the run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from melaflow.covd import spec as covd
from melaflow.dataset.quotas import check_grouped, check_splittable
from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.form import AblationSettings, AdaptationSettings, Settings
from melaflow.methods import METHODS
from melaflow.model.description import ModelDescription
from melaflow.records import RunParameters
from melaflow.registry.anchor import (
    choose_anchor,
    open_challenged_champion,
    read_training_split,
    write_anchor,
)
from melaflow.registry.keys import read_provenance
from melaflow.registry.runs import check_store, resolve_run
from melaflow.settings import (
    BlendSettings,
    DataSettings,
    ExternalSettings,
    FineTuningSettings,
    IngestSettings,
    SplitSettings,
    refuse_promotion_by_image,
)
from melaflow.sources.links import align_scopes
from melaflow.sources.listing import Listing, scan_sources
from melaflow.specs import MethodSpec
from melaflow.store import open_cache_store, open_store
from melaflow.training.weights import verify_weights
from melaflow.version import compute_code_digest, get_versions
from melaflow.workflows import ablation
from melaflow.workflows.adaptation.parent import create_reference
from melaflow.workflows.jobs import (
    AdaptationBlendJob,
    AdaptationSplitJob,
    FineTuningJob,
    IngestJob,
    SplitJob,
    TrainingJob,
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    ingest: IngestJob
    external: IngestJob | None = None
    split: SplitJob
    blend: BlendSettings
    members: dict[str, list[list[TrainingJob]]]
    """For each enabled method and each of its members and folds, the job of each step."""
    parameters: RunParameters


class AdaptationPlan(NamedTuple):
    ingest: IngestJob
    split: AdaptationSplitJob
    fine_tune: FineTuningJob
    blend: AdaptationBlendJob
    parameters: RunParameters


def plan_run(settings: Settings) -> Plan:
    start_time = time.monotonic()
    external = None
    messages: list[str] = []
    with _collect_refusal(messages):
        if settings.promote:
            refuse_promotion_by_image(settings.split_by)
    with _collect_refusal(messages):
        check_store(settings)
    with _collect_refusal(messages):
        _check_weight_names(settings)
    with _collect_refusal(messages):
        listing = _scan_data(settings)
        anchor = choose_anchor(open_store(settings.store), settings, listing)
    with _collect_refusal(messages):
        if settings.external_data:
            shared = settings.model_dump(include=set(ExternalSettings.SHARED))
            external = scan_sources(DataSettings.parse(shared | {"data": settings.external_data}))
            check_grouped(external.summary, settings.select_settings(SplitSettings))
    if messages:
        raise Refusal("\n".join(dict.fromkeys(messages)))
    if external:
        external = _align_external(external, listing, settings.patient_ids)
    # Last, since it may download weights.
    members = {
        name: [
            jobs
            for variant in method.list_variants(settings)
            for jobs in _plan_folds(_plan_member(method, settings, variant), settings.folds)
        ]
        for name, method in METHODS.items()
        if name in settings.methods
    }
    return Plan(
        ingest=_plan_ingest("ingest", settings, listing),
        external=_plan_ingest("external", settings, external) if external else None,
        split=SplitJob(settings=settings.select_settings(SplitSettings), anchor=anchor),
        blend=settings.select_settings(BlendSettings),
        members=members,
        parameters=_record_parameters(settings, listing, anchor, start_time),
    )


def plan_ablation(settings: AblationSettings) -> Plan:
    start_time = time.monotonic()
    store = check_store(settings.model_copy(update={"run_name": ""}))
    ablation.refuse_name_in_use(store, settings.run_name)
    trained = {"methods": [covd.SPEC.name], "covd_backbones": settings.covd_backbones[:1]}
    _check_weight_names(settings.model_copy(update=trained))
    listing = _scan_data(settings)
    (job,) = _plan_member(covd.SPEC, settings, settings.covd_backbones[0])
    trials = [
        [job.model_copy(update={"trial": label, "settings": job.settings | overrides})]
        for label, overrides in ablation.list_trials(settings).items()
    ]
    return Plan(
        ingest=_plan_ingest("ingest", settings, listing),
        split=SplitJob(settings=settings.select_settings(SplitSettings), anchor=""),
        blend=settings.select_settings(BlendSettings),
        members={covd.SPEC.name: trials},
        parameters=_record_parameters(settings, listing, "", start_time),
    )


def plan_adaptation(settings: AdaptationSettings) -> AdaptationPlan:
    start_time = time.monotonic()
    run = resolve_run(check_store(settings), settings.model)
    run.verify_files()
    read_provenance(run, require_key=settings.patient_ids != "per_source")
    open_challenged_champion(run.store, settings)
    listing = scan_sources(settings.select_settings(DataSettings))
    check_grouped(listing.summary, None)
    _check_deciding_source(listing, settings.deciding_source)
    image_size = run.read_record(ModelDescription, "model/model.json").image_size
    parent = create_reference(settings.store, run)
    anchor = write_anchor(read_training_split(run))
    parameters = _record_parameters(settings, listing, anchor, start_time)
    parameters.parent = run.name
    parameters.settings |= {"model": run.name, "split_by": "group", "image_size": image_size}
    return AdaptationPlan(
        _plan_ingest("ingest", settings.model_copy(update={"image_size": image_size}), listing),
        AdaptationSplitJob(
            parent=parent, split_seed=settings.split_seed, patient_ids=settings.patient_ids
        ),
        FineTuningJob(parent=parent, settings=settings.select_settings(FineTuningSettings)),
        AdaptationBlendJob(parent=parent, settings=settings.select_settings(BlendSettings)),
        parameters,
    )


def read_listing(digest: str) -> Listing:
    cache = open_cache_store()
    try:
        return Listing.from_bytes(cache.read(f"listings/{digest}"))
    except KeyError:
        raise Refusal(f"{cache.location} has no listings/{digest}. Start the run again.") from None


@contextmanager
def _collect_refusal(messages: list[str]) -> Iterator[None]:
    """Append the block's refusal to `messages`, so that all are reported together."""
    try:
        yield
    except Refusal as refusal:
        messages.append(str(refusal))


def _scan_data(settings: Settings) -> Listing:
    listing = scan_sources(settings.select_settings(DataSettings))
    check_splittable(listing, settings.select_settings(SplitSettings))
    _check_deciding_source(listing, settings.deciding_source)
    return listing


def _check_weight_names(settings: Settings) -> None:
    """A misspelt name would train from the default weights without a word."""
    networks = {
        step.pretrained.format(variant=variant)
        for method in (METHODS[name] for name in settings.methods)
        for variant in method.list_variants(settings)
        for step in method.steps
    }
    for name in settings.get_weight_files().keys() - networks:
        raise Refusal(
            f"backbone_weights names {name!r}, which this run doesn't train. Correct it,"
            f" covd_backbones or methods. {suggest_nearest_name(name, networks)}"
        )


def _check_deciding_source(listing: Listing, source: str) -> None:
    if source and source not in listing.sources:
        raise Refusal(
            f"deciding_source={source!r} is not a source of the data."
            f" {suggest_nearest_name(source, listing.sources)}"
        )
    if source and not any(r.source == source and r.diagnosis == "mel" for r in listing.records):
        raise Refusal(
            f"deciding_source={source!r} has no melanoma to fit a threshold on. Name another"
            " source, or none."
        )


def _align_external(external: Listing, listing: Listing, patient_ids: str) -> Listing:
    """`external`, linked to the patients that it shares with the run's own data."""
    known, queried = (((r.checksum, r.links) for r in each.records) for each in (listing, external))
    links = align_scopes(known, queried, patient_ids)
    records = [r._replace(links=each) for r, each in zip(external.records, links, strict=True)]
    return replace(external, records=records)


def _plan_ingest(step: str, settings: Settings, listing: Listing) -> IngestJob:
    digest, selected = listing.fingerprint, settings.select_settings(IngestSettings)
    open_cache_store().write(f"listings/{digest}", listing.to_bytes())
    return IngestJob(step=step, settings=selected, listing=digest, code=compute_code_digest())


def _plan_member(method: MethodSpec, settings: Settings, variant: str) -> list[TrainingJob]:
    jobs = []
    for step in method.steps:
        network, digest = step.pretrained.format(variant=variant), ""
        values = settings.select_settings(step.settings).model_dump()
        if file := settings.get_weight_files().get(network):
            values["weights"] = file
        # Without a weights file only a user's model name needs verifying, which imports timm.
        if network and (file or settings.weights != "none" or network == variant):
            digest = verify_weights([network], file or settings.weights)
        jobs.append(TrainingJob(step=step.name, settings=values, variant=variant, weights=digest))
    method.validate_variant(settings, variant)
    return jobs


def _plan_folds(jobs: list[TrainingJob], fold_count: int) -> list[list[TrainingJob]]:
    if fold_count == 1:
        return [jobs]
    return [[job.model_copy(update={"fold": fold}) for job in jobs] for fold in range(fold_count)]


def _record_parameters(
    settings: Settings, listing: Listing, anchor: str, start_time: float
) -> RunParameters:
    return RunParameters(
        settings=settings.dump_form(),
        data_fingerprint=listing.fingerprint,
        anchor=anchor,
        versions=dict(sorted((get_versions() | {"code": compute_code_digest()}).items())),
        step_seconds={"check": round(time.monotonic() - start_time, 1)},
    )
