"""The end of a run: its best or last checkpoint becomes RUN/model."""

from pretrain.common.errors import CommandError
from pretrain.common.model_card import CARD_FILE, write_card
from pretrain.engine.run.card import card_sections
from pretrain.engine.run.checkpoints import (
    checkpoint_of,
    export_model,
    find_checkpoint,
    list_checkpoints,
    read_state,
)
from pretrain.engine.run.folder import MODEL_FOLDER, Run
from pretrain.engine.run.status import STOP_FILE, read_status, write_status


def finish_run(run: Run) -> None:
    """Export the model and record the end. For a run that had finished, only missing files are written."""
    last = list_checkpoints(run.folder)[-1]
    progress, status = read_state(last).progress, read_status(run.folder)
    if progress.skipped_in_a_row:  # the last update may have ruined the weights
        write_status(run.folder, "diverged", progress.step)
        raise CommandError(
            f"{run.folder}: no model was exported, as the loss or the gradient was not finite from step"
            f" {progress.step - progress.skipped_in_a_row + 1} to the last, which is saved; give the run more"
            " steps, or go on from an earlier checkpoint with --branch_from and a lower learning rate"
        )
    best = run.surviving(progress.best)
    chosen = checkpoint_of(run.folder, best.step) if best else find_checkpoint(last, model_only=True)
    had_finished = status and (status.state, status.checkpoint_step) == ("finished", progress.step)
    export_model(chosen, run.folder / MODEL_FOLDER, overwrite=not had_finished)
    if not (had_finished and (run.folder / MODEL_FOLDER / CARD_FILE).exists()):
        write_card(run.folder / MODEL_FOLDER, card_sections(chosen))
    write_status(run.folder, "finished", progress.step)
    (run.folder / STOP_FILE).unlink(missing_ok=True)
