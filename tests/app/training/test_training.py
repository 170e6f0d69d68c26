import csv
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import astuple, dataclass, replace
from itertools import compress
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import zoo
from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.preprocessing.reference_masks import compute_fingerprint
from zoo.training import losses
from zoo.training.data_sources import parse_per_directory
from zoo.training.patch_sampler import PatchSampler
from zoo.training.trainer import Trainer
from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.config import Score
from zoo_core.checkpoints.weights import unpack
from zoo_core.names import REGIONS, SEQUENCES, regions_shown
from zoo_core.testing.phantom import SMALL_SHAPE, make_phantom_images, write_phantom
from zoo_core.testing.random_checkpoint import untrained
from zoo_core.training.recipe import CLINICAL

TINY = """
recipe = "diffbts"
steps = 6
validations = 3
config = {widths = [8, 8], time_width = 8, patch_size = 1}
patches = {size = [24, 24, 24], batch = 2}
augmentation = {drop_subset = 0, cavity = 0, wide_ventricles = 0, white_matter_lesions = 0}
stages = [{optimizer = "adamw", rate = 0.003}]
"""


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    for seed, split in enumerate(["train", "train", "val"]):
        write_phantom(root / split / f"BraTS2021_9100{seed}", seed=seed, shape=SMALL_SHAPE)
    (root / "tiny.toml").write_text(TINY)
    return root


@pytest.fixture
def job(cohort, tmp_path):
    data = [cohort / "train"], [cohort / "val"]
    return Job(str(cohort / "tiny.toml"), *data, tmp_path / "run")


@dataclass
class Job:
    recipe: str
    data: list
    validation: list
    directory: Path
    changes: dict | None = None
    parent: str | None = None
    labels: str = ()
    weights: list = ()


def train(job):
    recipe, data, val, directory = astuple(job)[:4]
    options = {name: getattr(job, name) for name in ("changes", "parent", "labels", "weights")}
    return zoo.train(recipe, data, directory, val=val, device="cpu", **options)


def get_cli_arguments(job):
    return [
        "train",
        job.recipe,
        *job.data,
        "--val",
        *job.validation,
        "-o",
        job.directory,
        "--device=cpu",
    ]


def test_a_run_learns_and_records_no_names(job, cohort):
    changes = {"steps": 120, "stages": {"0": {"rate": 0.02}}, "patches": {"coarse": 0.3}}
    best = train(replace(job, changes=changes))
    assert best.config.scores[0].dice["wt"] > 0.7
    assert set(best.config.trained_on) == {
        compute_fingerprint(resolve_single_case(c)) for c in job.data[0].iterdir()
    }
    text = b"".join(data for path, data in best.files().items() if "safetensors" not in path)
    assert b"BraTS2021_9" not in text and str(cohort).encode() not in text
    rows = list(csv.DictReader((job.directory / "log.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["dice"]] == ["40", "80", "120"]
    assert max(float(row["dice"] or 0) for row in rows) == round(best.config.scores[0].mean, 4)
    assert (job.directory / "curve.png").exists()


def test_a_killed_run_resumes_to_the_same_weights(job, tmp_path):
    kill = (
        "import os; from zoo.training.trainer import Trainer; from zoo.cli import main;"
        "run_step = Trainer.run_step;"
        "Trainer.run_step = "
        "lambda self: os.kill(os.getpid(), 9) if self.state.step == 3 else run_step(self);"
        "main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", kill, *get_cli_arguments(job)]).returncode
        == -signal.SIGKILL
    )
    train(job)
    train(replace(job, directory=tmp_path / "uninterrupted"))
    resumed, uninterrupted = (
        Checkpoint.read(f / "last") for f in (job.directory, tmp_path / "uninterrupted")
    )
    assert resumed.weights == uninterrupted.weights
    with pytest.raises(zoo.ZooError, match=r"other settings \(steps\)"):
        train(replace(job, changes={"steps": 9}))


def test_two_processes_train_every_fold(job):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    )
    arguments = ["-m", "zoo_core", *get_cli_arguments(job), "--folds=2", "--set=validations=1"]
    subprocess.run([sys.executable, *launch.split(), *arguments], check=True)
    for member in zoo.load(job.directory / "ensemble").checkpoint.members:
        (run,) = member.config.history
        assert run.steps == 6 and run.hardware.startswith("2 × ")
    assert len((job.directory / "folds.csv").read_text().splitlines()) == 3


def test_minutes_fit_the_schedule_to_the_clock(job, monkeypatch):
    ticks = iter(range(1, 10_000, 6))
    monkeypatch.setattr("zoo.training.trainer.time", type("T", (), {"monotonic": ticks.__next__}))
    train(replace(job, changes={"minutes": 1, "steps": 1000}))
    (run,) = Checkpoint.read(job.directory / "last").config.history
    *_, last = csv.DictReader((job.directory / "log.csv").read_text().splitlines())
    assert (run.steps, run.minutes) == (10, 1) and float(last["rate"]) < 1e-4


def test_early_stopping_keeps_best_and_second(job, monkeypatch):
    scores = iter([0.5, 0.6, 0.4, 0.55, 0.9])

    def validate(model, cases, subsets, check_content):
        return (Score(cases=1, dice=dict.fromkeys(("wt", "tc", "et"), next(scores))),)

    monkeypatch.setattr("zoo.training.checkpoint_saver.validate_model", validate)
    train(replace(job, changes={"validations": 6, "patience": 2, "keep": 2}))
    kept = [Checkpoint.read(job.directory / name) for name in ("best", "second", "last")]
    assert [checkpoint.config.history[0].steps for checkpoint in kept] == [2, 4, 4]


def test_ranger_is_followed_by_the_mean_of_snapshots(job, monkeypatch):
    heads, run_step = [], Trainer.run_step

    def record_head(trainer):
        value = run_step(trainer)
        heads.append(trainer.segmenter.denoiser.head.weight.detach().clone())
        return value

    monkeypatch.setattr(Trainer, "run_step", record_head)
    stages = [{"optimizer": "lookahead_radam"}, {"optimizer": "adam", "rate": 0.1, "snapshots": 2}]
    train(replace(job, changes={"steps": 8, "stages": stages}))
    head = unpack(Checkpoint.read(job.directory / "last")).denoiser.head.weight
    assert torch.allclose(head, (heads[5] + heads[7]) / 2, atol=1e-3)


def test_fine_tuning_inherits_weights_and_training_cases(job, cohort, tmp_path):
    parent = train(job)
    first, second = sorted(job.data[0].iterdir())
    child = replace(
        job, data=[first], directory=tmp_path / "child", parent=str(job.directory / "best")
    )
    with pytest.raises(zoo.ZooError, match="being fine-tuned trained on it"):
        train(replace(child, validation=[second]))
    with pytest.raises(zoo.ZooError, match="another network"):
        train(replace(child, changes={"config": {"widths": [8, 16]}}))
    tuned = train(replace(child, changes={"stages": {"0": {"rate": 1e-9}}}))
    assert tuned.config.trained_on == parent.config.trained_on and len(tuned.config.history) == 2
    assert torch.allclose(*(unpack(c).denoiser.head.weight for c in (parent, tuned)))


def test_tuning_can_keep_a_share_of_the_parent_or_move_one_layer(job, tmp_path):
    def train_weights(name, **changes):
        changes |= {"steps": 2, "validations": 1, "freeze_norms": True}
        tuning = replace(
            job, directory=tmp_path / name, parent=str(tmp_path / "parent"), changes=changes
        )
        return unpack(train(tuning)).state_dict()

    parent = untrained("diffbts", config={"widths": [8, 8], "time_width": 8, "patch_size": 1})
    parent.write(tmp_path / "parent")
    start, moved = unpack(parent).state_dict(), train_weights("all", stages=[{"rate": 0.1}])
    blend = train_weights("blend", stages=[{"rate": 0.1}], parent_share=0.25)
    key = "denoiser.head.weight"
    assert not torch.allclose(moved[key], start[key], atol=0.02)
    assert torch.allclose(blend[key], moved[key].lerp(start[key], 0.25), atol=1e-3)
    head = train_weights("head", only="head.bias", stages=[{"rate": 0.1}])
    assert [name for name in start if not torch.equal(start[name], head[name])] == [
        "denoiser.head.bias"
    ]


def test_an_overview_starts_as_a_copy_and_then_stays_with_its_model(job, tmp_path):
    def train_weights(name, parent, **changes):
        changes |= {"steps": 2, "validations": 1, "freeze_norms": True, "stages": [{"rate": 0.01}]}
        run = replace(
            job, directory=tmp_path / name, parent=str(tmp_path / parent), changes=changes
        )
        tensors = unpack(train(run)).state_dict()
        return {key.partition(".")[0]: tensors[key] for key in tensors if "head.weight" in key}

    parent = untrained("diffbts", config={"widths": [8, 8], "time_width": 8, "patch_size": 1})
    parent.write(tmp_path / "parent")
    start = unpack(parent).denoiser.head.weight
    alone = {"config": {"overview": True}, "only": "overview", "patches": {"halved": True}}
    added = train_weights("added", "parent", **alone)
    assert torch.equal(added["denoiser"], start)
    assert 0 < (added["overview"] - start).abs().max() < 0.03
    tuned = train_weights("tuned", "added/best")
    assert not any(torch.equal(tuned[name], added[name]) for name in ("denoiser", "overview"))
    assert list(train_weights("dropped", "added/best", config={"overview": False})) == ["denoiser"]


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_norms_keep_their_statistics(job, frozen):
    tensors = unpack(train(replace(job, changes={"freeze_norms": frozen}))).state_dict()
    means = [tensor for name, tensor in tensors.items() if name.endswith("running_mean")]
    assert {bool(mean.any()) for mean in means} == {not frozen}


def test_a_renamed_training_case_is_rejected_for_validation(job, tmp_path):
    (copy := tmp_path / "someone").mkdir()
    for file in next(job.data[0].iterdir()).iterdir():
        shutil.copy(file, copy / file.name.rpartition("_")[2])
    with pytest.raises(zoo.ZooError, match="same patient is in the training set"):
        train(replace(job, validation=[copy], labels="brats2021"))


def test_heterogeneous_cohorts_train_together(job, cohort, tmp_path, monkeypatch):
    """Heads: TCGA's names, which suggest BraTS's labels, a skull, FLAIR alone and a binary mask."""
    (head := tmp_path / "heads/TCGA-XX-0001").mkdir(parents=True)
    images = make_phantom_images(seed=7, shape=SMALL_SHAPE)
    flair, tumour = (np.asarray(images[name].dataobj) for name in ("flair", "seg"))
    volumes = {"flair": np.where(flair, flair, 900), "seg": tumour > 0, "brainmask": flair != 0}
    for name, voxels in volumes.items():
        image = nib.Nifti1Image(voxels.astype("i2"), images["seg"].affine)
        image.to_filename(head / f"{head.name}_{name}.nii.gz")
    batches, batch = [], PatchSampler.sample_batch
    monkeypatch.setattr(
        PatchSampler, "sample_batch", lambda *a: batches.append(batch(*a)) or batches[-1]
    )
    changes = {"augmentation": CLINICAL.model_dump(), "steps": 30, "validations": 1}
    data, weights = [cohort / "train", head.parent], {head.parent: 8}
    best = zoo.train(
        job.recipe, data, job.directory, val=cohort / "val", changes=changes, weights=weights
    )

    shown = torch.cat([b.image.flatten(2).any(2) for b in batches]).tolist()
    region_mask = torch.cat([b.region_mask for b in batches]).bool().tolist()
    for sequences, regions in zip(shown, region_mask, strict=True):
        assert tuple(compress(REGIONS, regions)) == regions_shown([*compress(SEQUENCES, sequences)])
    assert 0.65 < shown.count([False, False, False, True]) / len(shown) < 0.95
    assert len(best.config.scores) == len(best.config.accepts) == 14
    assert {s.sequences: tuple(s.dice) for s in best.config.scores}["t1ce",] == ("tc", "et")
    with pytest.raises(zoo.ZooError, match="above zero"):
        train(replace(job, weights=["0"]))
    with pytest.raises(zoo.ZooError, match="not an input of this run"):
        train(replace(job, labels=["elsewhere=binary"]))


def test_a_convention_may_be_spelled_out_for_all_directories_or_one(tmp_path):
    one, other = tmp_path / "site=1", tmp_path / "other"
    spelled = "wt=1+2+3,tc=2+3,et=3"
    assert parse_per_directory([f"{one}=msd", spelled], [one, other], "") == {
        one: "msd",
        other: spelled,
    }
    assert parse_per_directory({one: spelled}, [one, other], "") == {one: spelled}


def test_cross_validation_never_shows_a_fold_its_test_patients(job, tmp_path):
    ids = ["sub-1_ses-1", "sub-1_ses-2", "sub-2_ses-1", "sub-3_ses-1", "sub-4_ses-1"]
    for seed, name in enumerate(ids):
        directory = tmp_path / "data" / name.replace("_", "/") / "anat"
        directory.mkdir(parents=True)
        images = make_phantom_images(seed=seed, shape=(32, 32, 32))
        images["flair"].to_filename(directory / f"{name}_FLAIR.nii.gz")
        images["seg"].to_filename(directory / f"{name}_desc-tumor_dseg.nii.gz")
    changes = {"sequences": ["flair"], "steps": 2, "validations": 1}
    options = {"folds": 2, "changes": changes, "labels": "brats2021", "check_content": False}
    done = zoo.train(job.recipe, tmp_path / "data", job.directory, **options)
    rows = csv.DictReader((job.directory / "folds.csv").read_text("utf-8-sig").splitlines())
    fold = {row["case"]: int(row["fold"]) for row in rows}
    assert sorted(done.scores.cases) == sorted(fold) == ids and fold[ids[0]] == fold[ids[1]]
    for case in find_cases([tmp_path / "data"]):
        fold_model = done.ensemble.members[fold[case.id] - 1]
        assert (
            zoo.open_result(job.directory / "out-of-fold", case.id).record.weights
            == fold_model.digest
        )
        assert compute_fingerprint(case) not in fold_model.config.trained_on
    again = zoo.train(job.recipe, tmp_path / "data", job.directory, **options)
    assert (
        again.ensemble.digest
        == zoo.load(job.directory / "ensemble").checkpoint.digest
        == done.ensemble.digest
    )


def test_fp16_gradients_are_unscaled_in_every_stage(job, monkeypatch):
    changes = {"stages": [{"optimizer": "muon"}, {"optimizer": "adam"}], "validations": 1}
    gradient_norms, clip = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr("zoo.training.trainer.choose_autocast_dtype", lambda device: torch.float16)
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *a: gradient_norms.append(clip(*a))
    )
    train(replace(job, changes=changes))
    assert len(gradient_norms) == 6 and 0 < gradient_norms[-1] < 100  # the loss scale is 65,536


def test_a_cpu_with_bf16_trains_in_it(job, monkeypatch):
    dtypes, forward = set(), losses.compute_loss
    monkeypatch.setattr("zoo.training.trainer.has_bf16", lambda device: True)
    monkeypatch.setattr(losses, "compute_loss", lambda x, *a: dtypes.add(x.dtype) or forward(x, *a))
    train(replace(job, changes={"steps": 2, "validations": 1}))
    assert dtypes == {torch.bfloat16}


def test_a_cohort_that_lacks_a_sequence_can_train_without_it(job, cohort, tmp_path):
    copy = shutil.copytree(cohort, tmp_path / "copy", ignore=shutil.ignore_patterns("*t1ce*"))
    job = replace(job, data=[copy / "train"], validation=[copy / "val"])
    with pytest.raises(zoo.ZooError, match="Missing t1ce"):
        train(job)
    best = train(replace(job, changes={"sequences": ["t1", "t2", "flair"]}))
    assert best.config.scores[0].dice.keys() == {"wt"}
    model = zoo.load(job.directory / "best")
    whole, partial = (model.predict(root / "val") for root in (cohort, copy))
    assert np.array_equal(whole.probabilities["wt"].dataobj, partial.probabilities["wt"].dataobj)
    assert any("does not read t1ce" in warning for warning in whole.warnings)


def test_tumour_free_cases_need_no_label_option_and_report_false_positives(job, tmp_path):
    for seed, split in enumerate(["healthy_train", "healthy_val"], 20):
        (directory := tmp_path / split / f"control{seed}").mkdir(parents=True)
        images = make_phantom_images(seed=seed, shape=SMALL_SHAPE)
        images["flair"].to_filename(directory / "flair.nii.gz")
        empty = nib.Nifti1Image(np.zeros(SMALL_SHAPE, "u1"), images["seg"].affine)
        empty.to_filename(directory / "seg.nii.gz")
    changes = {"steps": 2, "validations": 1, "sequences": ["t2", "flair"]}
    changes |= {"config": {"head_bias": 9}, "augmentation": {"drop_subset": 0.5}}
    job = replace(job, data=[*job.data, tmp_path / "healthy_train"], changes=changes)
    best = train(replace(job, validation=[*job.validation, tmp_path / "healthy_val"]))
    scores = {score.sequences: score for score in best.config.scores}
    brain_ml = np.count_nonzero(images["flair"].dataobj) / 1000
    assert (scores["t2", "flair"].cases, scores["t2", "flair"].tumour_free_cases) == (1, 1)
    assert scores["t2", "flair"].false_positive_ml == pytest.approx(brain_ml, rel=0.01)
    assert scores["t2",].false_positive_ml is None
    *_, last = csv.DictReader((job.directory / "log.csv").read_text().splitlines())
    assert float(last["false_positive_ml"]) == scores["t2", "flair"].false_positive_ml
    with pytest.raises(zoo.ZooError, match="Every validation case is tumour-free"):
        train(replace(job, validation=[tmp_path / "healthy_val"], directory=tmp_path / "other"))
