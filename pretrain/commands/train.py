"""The one `train` command, which serves every task."""

import sys
from collections.abc import Callable
from importlib.util import find_spec

from pretrain.common import plugins
from pretrain.common.commandline import Parser, positive_int
from pretrain.common.environment import Launch
from pretrain.common.errors import InputError
from pretrain.engine.cluster.signals import end_with_launcher
from pretrain.engine.cluster.slurm import run_job
from pretrain.engine.config import TrainConfig
from pretrain.engine.run.lease import refuse_if_owned
from pretrain.engine.spec import TaskSpec
from pretrain.recipes.reader import Request, read_request
from pretrain.recipes.schema import PRETRAINING

_ABOUT = "Dotted flags override the recipe; the same command with the same --out resumes."
_APEX_EXTENSIONS = {"apex_adam": "amp_C", "apex_layer_norm": "fused_layer_norm_cuda"}


def main(program: str, arguments: list[str]) -> None:
    train(PRETRAINING, "Pretrain a model.", program, arguments)


def train_detector(program: str, arguments: list[str]) -> None:
    from pretrain.detector.spec import DETECTOR

    about = "Train the bottom-up detector on Visual Genome's objects and attributes."
    train(DETECTOR, about, program, arguments)


def train(tasks: TaskSpec | plugins.Table, about: str, program: str, arguments: list[str]) -> None:
    """Read the recipe, and train. torch and DeepSpeed are slow to import, so each waits for good input."""

    def read() -> Request:
        return read_request(tasks, arguments, _parser(program, about))

    request = read()
    recipe, mode, (tool, _, command) = request.recipe, request.options, program.rpartition(" ")
    if (mode.gpus or mode.nodes or mode.gpu_name) and not mode.dry_run:
        raise InputError(
            "--gpus, --nodes and --gpu_name are for --dry-run; a real run has its launcher's ranks"
        )
    _check_installed(recipe.train)
    end_with_launcher()
    refuse_if_owned(recipe.out)

    if mode.dry_run:
        from pretrain.engine.dry_run import dry_run
        from pretrain.engine.run.folder import Run

        if Launch.from_environment().rank == 0:
            gpus = mode.gpus or mode.nodes or 1
            run = Run(request.resolved_recipe(), request.user_keys)
            dry_run(run, request.spec.build_task, gpus, mode.nodes, mode.gpu_name)
    elif mode.srun:
        own = [argument for argument in arguments if argument != "--srun"]
        run_job(recipe, [sys.executable, "-u", "-m", tool.removeprefix("vil-"), command, *own])
    elif exit_status := _train(tool, request, read):
        sys.exit(exit_status)


def _parser(program: str, about: str) -> Parser:
    parser = Parser(program, f"{about} {_ABOUT}", "%(prog)s --recipe RECIPE --out RUN [--KEY VALUE ...]")
    parser.add_argument(
        "--dry-run",
        "--dry_run",
        action="store_true",
        help="Only check the files, and print the recipe, the batch arithmetic, and what the run will need.",
    )
    parser.add_argument("--gpus", type=positive_int, metavar="N", help="For --dry-run: in all; by default 1.")
    parser.add_argument(
        "--nodes", type=positive_int, metavar="N", help="For --dry-run; by default 1 per 8 GPUs."
    )
    parser.add_argument("--gpu_name", metavar="NAME", help="For --dry-run, such as A100; by default H100.")
    parser.add_argument(
        "--profile", action="store_true", help="Write a trace of three steps on rank 0 to RUN/trace.json.gz."
    )
    parser.add_argument(
        "--srun", action="store_true", help="Inside a Slurm job: start the ranks, and requeue."
    )
    return parser


def _check_installed(config: TrainConfig) -> None:
    """Refuse the settings whose optional package is missing."""
    if config.wandb_project and not find_spec("wandb"):
        raise InputError("train.wandb_project needs the wandb extra: pip install '.[wandb]' in the checkout")
    for key, extension in _APEX_EXTENSIONS.items():
        if getattr(config, key) and not (find_spec("apex") and find_spec(extension)):
            raise InputError(
                f"train.{key} needs NVIDIA's apex with its CUDA extensions (PyPI's apex is another project):"
                " git clone https://github.com/NVIDIA/apex &&"
                " APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation ./apex"
            )


def _train(program: str, request: Request, read_again: Callable[[], Request]) -> int:
    from pretrain.engine.cluster.watchdog import watched
    from pretrain.engine.run.folder import Run
    from pretrain.engine.run.mirror import Mirror

    with watched(program, request.recipe.train.timeout_seconds) as barrier:
        if request.recipe.train.mirror:
            barrier()  # or a late rank would take the lease of the download for another job's
            if Launch.from_environment().rank == 0:
                Mirror(request.recipe).restore()
            barrier()
            request = read_again()  # a checkpoint has a say in the recipe
        run = Run(request.resolved_recipe(), request.user_keys)
        task = request.spec.build_task(run.recipe, run)
        run.check_data(task.fingerprints)

        from pretrain.engine.fit import launch

        return launch(task, run, profile=request.options.profile)
