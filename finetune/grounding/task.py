"""Grounding as a task: its training run, and its `Predictor`."""

import logging

from finetune.data import Examples, find_examples, fingerprint, split_examples
from finetune.grounding.data import GroundingBatch, GroundingBatches
from finetune.grounding.files import Expression, read_expressions
from finetune.grounding.model import GroundingModel
from finetune.grounding.spec import GroundingRecipe
from finetune.predictor import Predictor
from finetune.training import choice_term, examples_task
from pretrain.common.accuracy import Metrics
from pretrain.common.migrations import refuse
from pretrain.corpora.rows import TableOptions
from pretrain.engine.run.folder import Run
from pretrain.engine.run.results import run_of
from pretrain.engine.task import Forward, Task, Term
from pretrain.recipes.start import start_model
from pretrain.regions.images import Outline, draw_outlines, load_image
from pretrain.report.samples import save_picture
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

MIN_CEILING = 70.0  # MAttNet's detections, the fewest in use, reach 86


def grounding_task(recipe: GroundingRecipe, run: Run) -> Task:
    data, options = recipe.data, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    paths = filter(None, [data.refs, data.validation_refs])
    files = [(path, read_expressions(path, data.instances, options)) for path in paths]
    training, validation, _ = split_examples(data, shards, files[:1], files[1:])
    model = start_model(GroundingModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout)

    batches = GroundingBatches(shards, model.packer, training, recipe.train.seed)
    held = GroundingBatches(shards, model.packer, validation)
    held.run = run.folder
    log.info(f"{len(batches):,} expressions; the candidates set a ceiling of {batches.ceiling:.1f}%")
    allowed, flag = data.allow_unsuitable_regions, "--data.allow_unsuitable_regions true"
    _check_candidates(batches, allowed, flag, MIN_CEILING)
    if validation:
        _check_candidates(held, allowed, flag)

    def losses(forward: Forward, batch: GroundingBatch) -> dict[str, Term]:
        return {"grounding": choice_term(forward(batch.text, batch.regions), batch.targets, recipe.loss)}

    task = examples_task(recipe, run, model, batches, held, losses, ["grounding"])
    task.fixed_shapes = True
    task.fingerprints["data.refs"] = _fingerprint(training)
    task.fingerprints["data.validation_refs"] = _fingerprint(validation)
    return task


class GroundingPredictor(Predictor):
    """Grounding's part in `evaluate`, `predict` and `ask`."""

    model_class = GroundingModel

    def read(self, shards: Shards, labelled: bool) -> GroundingBatches:
        options = self.options
        expressions = read_expressions(options.refs, options.instances, TableOptions.of(options))
        examples = find_examples(expressions, shards, options.refs, options.split, labelled)
        batches = GroundingBatches(shards, self.model.packer, examples)
        batches.run = run_of(options.model)
        if labelled:
            _check_candidates(batches, options.allow_unsuitable_regions, "--allow_unsuitable_regions")
        return batches

    def ask(self) -> Metrics:
        options = self.options
        box, probability = self.model.locate(options.photograph, options.phrase, boxes=options.boxes)
        if options.picture:
            image = load_image(options.photograph)
            draw_outlines(image, [Outline(list(box), options.phrase, "lime")])
            save_picture(image, options.picture)
        return {"box": list(box), "probability": round(probability, 4)}


def _check_candidates(batches: GroundingBatches, allowed: bool, flag: str, min_ceiling: float = 0) -> None:
    """Refuse candidates that leave no choice, and unsuitable ones unless they are `allowed` by `flag`."""
    if not allowed and batches.detector_saw_boxes():
        refuse(
            f"{batches.shards}: its candidates are DETR's detections, and DETR was trained on the boxes of"
            " COCO's training images, among them all that RefCOCO is tested on; make shards with"
            f" `vil-pretrain shard --boxes`, or pass {flag} for a figure that is marked so"
        )
    if not allowed and batches.ceiling < min_ceiling:
        refuse(
            f"{batches.shards}: the ceiling is low: only {batches.ceiling:.1f}% of the true boxes are among"
            f" its regions; make shards with a detector or with `vil-pretrain shard --boxes`, or pass {flag}"
        )
    if not ((batches.chances > 0) & (batches.chances < 1)).any():
        refuse(
            f"{batches.shards}: there is nothing to choose among, as no expression has both a right and a"
            " wrong candidate; make shards with a detector, or with the boxes of all objects as --boxes"
        )


def _fingerprint(examples: Examples[Expression]) -> str:
    pairs = zip(examples.items, examples.images.tolist(), strict=True)
    return fingerprint([(item.text, image, item.box) for item, image in pairs])
