"""The examples of a report, with the guesses of every pretraining run that has a model to make them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.common.model_card import with_short_places
from pretrain.corpora.records import Record
from pretrain.engine.run.folder import CONFIG_FILE
from pretrain.evaluation.measures import model_for
from pretrain.objectives.config import ObjectivesConfig
from pretrain.recipes.schema import PretrainingData
from pretrain.report.examples import Example, Guesses, choose_examples, guess, inline_jpeg
from pretrain.report.runs import Phrase, RunRecord, read_phrases
from pretrain.report.samples import found_photographs
from pretrain.sharding.images import ImageFiles
from pretrain.shards.reader import Shards
from pretrain.shards.storage.location import Location

log = logging.getLogger(__name__)

ShownPhrases = dict[int, list[tuple[Phrase, str | None]]]
"""By a run's number: its phrases, each with its photograph in base 64 if that was found."""


@dataclass
class Gallery:
    """A report's examples, each run's guesses for them, and notes on what is missing."""

    source: str = ""
    role: str = ""
    """What those shards were to a run, if they are its own."""
    examples: list[Example] = field(default_factory=list)
    guesses: list[tuple[RunRecord, list[Guesses]]] = field(default_factory=list)
    phrases: ShownPhrases = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        log.warning(text)
        self.notes.append(with_short_places(text))


def gallery_of(
    runs: Sequence[RunRecord],
    folders: Sequence[Location] | None,
    photographs: ImageFiles | None,
    count: int,
    allow_other_extractor: bool,
) -> Gallery:
    """Choose examples and run each model on them. A fault is an error only in `folders` that were given."""
    gallery = Gallery()
    try:
        shards, gallery.role = (Shards(folders), "") if folders else _own_shards(runs[0])
        shards.check_fit_for_pretraining()
    except InputError as error:
        if folders:
            raise
        gallery.note(f"no examples: {error}; name shards with --shards")
        return gallery
    gallery.source = with_short_places(str(shards))
    gallery.examples = choose_examples(shards, photographs, count)

    for run in runs:
        if not (folder := run.newest_model()):
            gallery.note(f"no guesses of {run.name}: it has saved no checkpoint yet")
            continue
        try:
            model = model_for(folder, shards, allow_other_extractor)
        except InputError as error:
            if folders and folder.exists():  # a live run may just have replaced that checkpoint
                raise
            gallery.note(f"no guesses of {run.name}: {error}")
            continue
        with validating(run.folder / CONFIG_FILE):
            objectives = TypeAdapter(ObjectivesConfig).validate_python(run.settings["objectives"])
        gallery.guesses.append((run, [guess(model, objectives, example) for example in gallery.examples]))
    return gallery


def phrases_of(runs: Sequence[RunRecord], photographs: ImageFiles | None, count: int) -> ShownPhrases:
    found = {run.number: own for run in runs if (own := read_phrases(run.folder, count))}
    records = [Record(phrase.image) for own in found.values() for phrase in own]
    pictures = found_photographs(records, photographs) if records and photographs else []
    jpegs = {record.id: inline_jpeg(picture) for _, record, picture in pictures}
    return {number: [(phrase, jpegs.get(phrase.image)) for phrase in own] for number, own in found.items()}


def _own_shards(run: RunRecord) -> tuple[Shards, str]:
    """Open a run's local shards, and say what they were to it. Only `--shards` may contact a server."""
    with validating(run.folder / CONFIG_FILE):
        data = TypeAdapter(PretrainingData).validate_python(run.settings.get("data"))
    folders = data.validation_shards or data.shards
    if not all(isinstance(folder, Path) for folder in folders):
        raise InputError(f"the shards of {run.name} are remote")
    role = "validation" if data.validation_shards else "training"
    return Shards(folders), f", the {role} data of {run.name}"
