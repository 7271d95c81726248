"""A run's mirror in moto's S3, from the folder of a finished run and from real training."""

import shutil
import uuid
from contextlib import closing, suppress
from dataclasses import replace

import pytest
import yaml

from pretrain.common.errors import CommandError, InputError
from pretrain.engine.run import mirror
from pretrain.engine.run.checkpoints import (
    BestModel,
    StartModel,
    checkpoint_of,
    list_checkpoints,
    read_state,
    step_of,
    write_state,
)
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.run.status import read_status
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.storage import remote
from pretrain.shards.storage.bucket import Bucket
from pretrain.shards.storage.location import bucket_url
from tests import servers
from tests.pretrain.engine.helpers import wait_for
from tests.pretrain.sharding.inputs import GRID, jpeg, write_tar
from tests.support import flip_bit, losses_of, run_forked, scene_captions

WEIGHTS = "checkpoints/step-00000006/model.safetensors"


def hurry(set_attribute=setattr):
    for name in ("REQUEST_PATIENCE_SECONDS", "RETRY_SECONDS", "FINAL_PATIENCE_SECONDS"):
        set_attribute(mirror, name, 0.05)
    set_attribute(remote, "FIRST_WAIT_SECONDS", 0.01)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.proxied_s3(tmp_path_factory.mktemp("empty")) as proxy:
        yield proxy


@pytest.fixture
def bucket(s3, monkeypatch):
    hurry(monkeypatch.setattr)
    yield Bucket(bucket_url(f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"))
    s3.plan = lambda request: None


@pytest.fixture
def mirror_of(recipe, shards, bucket):
    def of(run, *flags):
        arguments = ["--recipe", recipe, "--data.shards", shards, "--train.mirror", bucket, "--out", run]
        return Mirror(read_recipe(PRETRAINING, [*arguments, *flags]))

    return of


def upload(mirror):
    with closing(mirror):
        mirror.start()
        mirror.update(with_model=True)
        wait_for(mirror.is_up_to_date, pause=0.01)


def upload_step_3_and_then_6(mirror_of, run, *flags):
    later = checkpoint_of(run, 6).rename(run.parent / "later")
    upload(mirror_of(run))
    later.rename(checkpoint_of(run, 6))
    upload(mirror_of(run, *flags))


def change_state(run, step, best=None, **changes):
    state = read_state(checkpoint := checkpoint_of(run, step))
    (checkpoint / "state.json").unlink()
    write_state(checkpoint, replace(state, progress=replace(state.progress, best=best), **changes))


def steps_in(run):
    return list(map(step_of, list_checkpoints(run)))


def test_a_lost_folder_gets_back_its_newest_checkpoint_and_its_metrics(
    mirror_of, bucket, copied_run, tmp_path
):
    upload_step_3_and_then_6(mirror_of, copied_run, "--train.keep_checkpoints", 1)
    assert {name.split("/")[1] for name in bucket.files("checkpoints")} == {"step-00000006"}
    assert {"model/model.safetensors", "model/config.json", "status.json"} <= bucket.files().keys()
    mirror_of(tmp_path / "new").restore(dry_run=True)
    assert not (tmp_path / "new").exists()
    mirror_of(tmp_path / "new").restore()
    assert steps_in(tmp_path / "new") == [6]
    for name in (WEIGHTS, "metrics.jsonl", "config.yaml"):
        assert (tmp_path / "new" / name).read_bytes() == (copied_run / name).read_bytes()


def test_a_dry_run_counts_only_the_steps_after_the_mirrors(
    mirror_of, bucket, train_here, copied_run, tmp_path
):
    upload(mirror_of(copied_run))
    done = train_here(tmp_path / "new", "--dry-run", "--train.mirror", bucket, "--train.steps", 8)
    plan = yaml.safe_load(done.out)
    assert plan["run"]["first_step"] == 7 and not (tmp_path / "new").exists()
    assert plan["time"]["hours"] == pytest.approx(2 * 7 / plan["time"]["samples_per_second"] / 3600, rel=0.02)
    train_here(tmp_path / "new", "--dry-run", "--train.mirror", bucket, "--train.steps", 5).refused("step 6")


def test_a_users_own_config_is_not_replaced_by_the_mirrors(mirror_of, copied_run, tmp_path):
    upload(mirror_of(copied_run))
    (project := tmp_path / "project").mkdir()
    (project / "config.yaml").write_text("mine: 1\n")
    mirror_of(project).restore()
    assert [path.read_text() for path in project.iterdir()] == ["mine: 1\n"]


def test_half_an_upload_is_never_taken_for_a_checkpoint(mirror_of, s3, copied_run, tmp_path):
    s3.plan = lambda request: 503 if request.command == "PUT" and request.path.endswith(WEIGHTS) else None
    with pytest.raises(CommandError, match="HTTP status 503"):
        upload_step_3_and_then_6(mirror_of, copied_run)
    mirror_of(tmp_path / "new").restore()
    assert steps_in(tmp_path / "new") == [3] and not list(tmp_path.glob("new/checkpoints/damaged-*"))


def test_a_damaged_copy_gives_way_to_the_one_before(mirror_of, bucket, copied_run, tmp_path):
    upload_step_3_and_then_6(mirror_of, copied_run)
    flip_bit(copied_run / WEIGHTS, 999)
    bucket.upload({WEIGHTS: copied_run / WEIGHTS})
    mirror_of(tmp_path / "new").restore()
    assert steps_in(tmp_path / "new") == [3]
    upload(mirror_of(tmp_path / "new", "--train.keep_checkpoints", 1))
    assert {name.split("/")[1] for name in bucket.files("checkpoints")} == {"step-00000003"}


def test_a_sound_best_checkpoint_is_not_replaced_by_the_mirrors(mirror_of, bucket, copied_run):
    change_state(copied_run, 6, best=BestModel(3, 1.0))
    upload(mirror_of(copied_run))
    bucket.upload({"checkpoints/step-00000003/model.safetensors": copied_run / "config.yaml"})
    shutil.rmtree(checkpoint_of(copied_run, 6))
    mirror_of(copied_run).restore()
    assert steps_in(copied_run) == [3, 6]


def test_a_checkpoint_that_vanishes_in_its_upload_pushes_out_no_other(mirror_of, bucket, s3, copied_run):
    def plan(request):
        if request.command == "PUT" and request.path.endswith(WEIGHTS):
            for state in copied_run.glob("checkpoints/*/state.json"):
                state.unlink()

    s3.plan = plan
    with suppress(CommandError):
        upload_step_3_and_then_6(mirror_of, copied_run, "--train.keep_checkpoints", 1)
    assert "checkpoints/step-00000003/state.json" in bucket.files()


def test_an_unforeseen_failure_of_the_upload_ends_the_wait(mirror_of, copied_run, monkeypatch):
    monkeypatch.setattr(Mirror, "_synchronize", lambda _: 1 / 0)
    with pytest.raises(CommandError, match="division by zero"):
        upload(mirror_of(copied_run))


def test_a_folder_that_is_behind_its_mirror_goes_on_from_there(mirror_of, copied_run):
    upload(mirror_of(copied_run))
    shutil.rmtree(checkpoint_of(copied_run, 6))
    with pytest.raises(CommandError, match="is at step 6, ahead of this attempt"):
        upload(behind := mirror_of(copied_run))
    assert behind.is_ahead
    mirror_of(copied_run).restore()
    assert steps_in(copied_run) == [3, 6]


def test_another_runs_mirror_is_left_alone(mirror_of, bucket, copied_run):
    upload(mirror_of(copied_run))
    before, config = bucket.files(), copied_run / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
    for action in (Mirror.restore, Mirror.start):
        with pytest.raises(InputError, match=r"holds a run that differs .* in train\.seed"):
            action(mirror_of(copied_run))
    assert bucket.files() == before


def test_a_run_from_another_start_model_is_another_run(mirror_of, copied_run):
    upload(mirror_of(copied_run))
    change_state(copied_run, 6, origins={"init": StartModel("elsewhere", "ab12")})
    with pytest.raises(InputError, match=r"holds a run that differs .* in init"):
        mirror_of(copied_run).start()


def test_another_run_is_not_fetched_into_a_new_folder(mirror_of, copied_run, tmp_path):
    upload(mirror_of(copied_run))
    with pytest.raises(InputError, match=r"holds a run that differs .* in train\.seed"):
        mirror_of(tmp_path / "new", "--train.seed", 1).restore()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "files",
    [{"config.yaml": "status.json"}, {"config.yaml": "config.yaml", "model/model.safetensors": WEIGHTS}],
    ids=["a user's config", "a model without checkpoints"],
)
def test_a_config_alone_does_not_make_a_mirror_ours(mirror_of, bucket, copied_run, files):
    bucket.upload({name: copied_run / source for name, source in files.items()})
    with pytest.raises(InputError, match="is not empty"):
        mirror_of(copied_run).start()


def test_a_mirror_that_is_taken_or_closed_to_us_is_refused(mirror_of, bucket, s3, copied_run):
    s3.plan = lambda request: 403 if request.command == "PUT" else None
    with pytest.raises(InputError, match="access is denied"):
        mirror_of(copied_run).start()
    s3.plan = lambda request: None
    bucket.upload({"thesis.pdf": copied_run / "config.yaml"})
    with pytest.raises(InputError, match=r"is not empty \(it holds thesis\.pdf\)"):
        mirror_of(copied_run).restore()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.mirror", "https://me:hunter2@127.0.0.1/run"], "train.mirror: expected s3://"),
        (["--train.mirror", "elsewhere"], "train.mirror: expected s3://"),
        (["--out", "s3://bucket/run"], "train.mirror copies a run"),
        (["--data.cache", "s3://bucket/cache"], "data.cache: must be a local path"),
    ],
)
def test_a_url_that_cannot_be_written_is_refused(train_here, tmp_path, flags, message):
    done = train_here(tmp_path / "run", *flags)
    done.refused(message)
    assert "hunter2" not in done.err


@pytest.mark.slow
def test_a_mirror_that_is_down_lets_the_run_train_but_not_finish(
    bucket, s3, recipe, shards, pretrained, tmp_path
):
    flags = ["--recipe", recipe, "--data.shards", shards, "--train.mirror", bucket, "--out", tmp_path]
    s3.plan = lambda request: 503
    done = run_forked("train", *flags, prepare=hurry)
    assert done.status == 1 and "HTTP status 503" in done.err.splitlines()[-1]
    assert losses_of(tmp_path) == pytest.approx(losses_of(pretrained), abs=1e-5)
    assert read_status(tmp_path).state == "running"
    s3.plan = lambda request: None
    assert run_forked("train", *flags).status == 0
    assert read_status(tmp_path).state == "finished" and b"finished" in bucket.read(["status.json"])[0]


@pytest.mark.slow
def test_from_tars_in_a_bucket_to_a_run_that_outlives_its_folder(
    bucket, recipe, vil_pretrain, train, tmp_path
):
    for number, captions in enumerate(scene_captions(12)):
        files = {f"{number}.jpg": jpeg(colour=(20 * number, 0, 0)), f"{number}.txt": "\n".join(captions)}
        bucket.upload({f"tars/{number}.tar": write_tar(tmp_path / "one.tar", files)})
    done = vil_pretrain("shard", "--webdataset", f"{bucket}/tars", *GRID, "--out", f"{bucket}/shards")
    assert done.status == 0, done.err

    def attempt(out, steps, *flags, **options):
        flags = ["--data.cache", tmp_path, "--train.steps", steps, *flags]
        done = train(tmp_path / out, *flags, data=f"{bucket}/shards", **options)
        assert done.status == 0, done.err
        return done

    attempt("unbroken", 8)
    attempt("run", 4, "--train.mirror", f"{bucket}/run")
    shutil.rmtree(tmp_path / "run")
    assert "is at step 4" in attempt("run", 8, "--train.mirror", f"{bucket}/run", ranks=2).err
    assert losses_of(tmp_path / "run") == pytest.approx(losses_of(tmp_path / "unbroken"), abs=1e-5)
    assert bucket.read(["run/model/model.safetensors"]) == [
        (tmp_path / "run/model/model.safetensors").read_bytes()
    ]
