"""Imported models beside their own tools: python benchmarks/imported.py DATA WORK

It needs `pip install nnunetv2`. DATA holds train/ and val/ with BraTS 2021 cases. Small models are
trained into WORK by nnU-Net and by MONAI, once; then each tool and zoo segment the same files.
"""

import argparse
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, median

import nibabel as nib
import numpy as np
import torch

import peers
import zoo
from harness import get_reference, measure_seconds
from zoo.datasets.label_conventions import find_labelled_cases
from zoo.prediction.model import Model
from zoo_core.cases import Case
from zoo_core.images.labels import decode_labels, encode, read_labels
from zoo_core.images.overlap import compute_dice

ORDER = ("t1ce", "t1", "t2", "flair")
UPDATES = 150
LABELS = {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3}
REGIONS = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing": [3]}
NNUNETS: dict[str, tuple[int, dict, str, list[int]]] = {
    "nnU-Net, plain, labels": (1, {"labels": LABELS}, "ExperimentPlanner", [0]),
    "nnU-Net, residual, regions, 2 folds": (
        2,
        {"labels": REGIONS, "regions_class_order": [2, 1, 3]},
        "nnUNetPlannerResEncM",
        [0, 1],
    ),
}
Predictor = Callable[
    [Case, Path], Path
]  # segments a case into a directory, and gives the mask's file


def train_nnunet(cases: list[Case], number: int, labels: dict, planner: str, folds: list) -> Path:
    """Train a small nnU-Net with its own planner and trainer, and return its directory."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    name = f"Dataset{number:03}_Glioma"
    results = Path(os.environ["nnUNet_results"], name)  # noqa: SIM112
    if len(checkpoints := list(results.glob("*/fold_*/checkpoint_final.*"))) == len(folds):
        return checkpoints[0].parents[1]
    raw = Path(os.environ["nnUNet_raw"], name)  # noqa: SIM112
    for part in ("imagesTr", "labelsTr"):
        (raw / part).mkdir(parents=True, exist_ok=True)
    for case in cases:
        for n, sequence in enumerate(ORDER):
            shutil.copy(str(case.sequences[sequence]), raw / f"imagesTr/{case.id}_{n:04}.nii.gz")
        values, image = read_labels(get_reference(case))
        values = encode(decode_labels(values, "brats2021"), "brats2023")
        nib.Nifti1Image(values, image.affine).to_filename(raw / f"labelsTr/{case.id}.nii.gz")
    description = {"channel_names": dict(enumerate(ORDER)), "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(
        json.dumps(description | labels | {"numTraining": len(cases)})
    )
    os.environ |= {"nnUNet_n_proc_DA": "1"}
    api.extract_fingerprints([number], num_processes=1)
    identifier = api.plan_experiments([number], planner)
    file = Path(os.environ["nnUNet_preprocessed"], name, f"{identifier}.json")  # noqa: SIM112
    plans = json.loads(file.read_text())
    plan = plans["configurations"]["3d_fullres"]
    plan |= {"patch_size": [64, 64, 64], "batch_size": 2}
    shape = plan["architecture"]["arch_kwargs"]
    shape |= {key: value[:4] for key, value in shape.items() if isinstance(value, list)}
    shape |= {"n_stages": 4, "features_per_stage": [16, 32, 64, 128]}
    shape["n_conv_per_stage_decoder"] = shape["n_conv_per_stage_decoder"][:3]
    if "n_blocks_per_stage" in shape:
        shape["n_blocks_per_stage"] = [1, 1, 2, 2]
    file.write_text(json.dumps(plans))
    api.preprocess([number], identifier, ["3d_fullres"], [1])
    os.environ |= {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}
    for fold in folds:
        trainer = get_trainer_from_args(
            name, "3d_fullres", fold, plans_identifier=identifier, device=torch.device("cpu")
        )
        trainer.num_epochs, trainer.num_val_iterations_per_epoch = 2, 2
        trainer.num_iterations_per_epoch = UPDATES // 2 // len(folds)
        trainer.initialize()
        trainer.network.to(memory_format=torch.channels_last_3d)  # only so that it ends sooner
        trainer.run_training()
    return Path(trainer.output_folder_base)


def create_nnunet_predictor(directory: Path, mirror: bool) -> Predictor:
    """Return nnU-Net's own inference for the model in `directory`."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    cpu = torch.device("cpu")
    predictor = nnUNetPredictor(use_mirroring=mirror, device=cpu, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), None)

    def segment(case: Case, out: Path) -> Path:
        files = [str(case.sequences[name]) for name in ORDER]
        predictor.predict_from_files_sequential([files], [str(out / case.id)])
        return out / f"{case.id}.nii.gz"

    return segment


def train_bundle(cases: list[Case], directory: Path) -> Path:
    """Write a bundle with the published one's network and transforms, trained briefly."""
    from monai import transforms as t
    from monai.losses import DiceCELoss

    if (directory / "models/model.pt").exists():
        return directory
    shape = {"blocks_down": [1, 2, 2, 4], "blocks_up": [1, 1, 1], "init_filters": 16}
    normalization: dict = {"keys": "image", "nonzero": True, "channel_wise": True}
    steps = [
        {"_target_": "LoadImaged", "keys": "image"},
        {"_target_": "NormalizeIntensityd"} | normalization,
    ]
    config = {
        "network_def": {"_target_": "SegResNet", "in_channels": 4, "out_channels": 3} | shape,
        "preprocessing": {"_target_": "Compose", "transforms": steps},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": list(peers.BUNDLE_SHAPE)},
    }
    names = {"inputs": ORDER, "outputs": ("Tumor core", "Whole tumor", "Enhancing tumor")}
    formats = {side: {"x": {"channel_def": dict(enumerate(n))}} for side, n in names.items()}
    for part in ("configs", "models"):
        (directory / part).mkdir(parents=True, exist_ok=True)
    (directory / "configs/inference.json").write_text(json.dumps(config))
    (directory / "configs/metadata.json").write_text(json.dumps({"network_data_format": formats}))

    # A coarse copy of each whole image keeps the fraction of background that the window has.
    prepare = t.Compose([t.LoadImaged("image"), t.NormalizeIntensityd(**normalization)])
    examples = []
    for case in cases:
        reference = decode_labels(read_labels(get_reference(case))[0], "brats2021")
        image = prepare({"image": [case.sequences[name] for name in ORDER]})["image"].as_tensor()
        target = torch.from_numpy(np.stack([reference[r] for r in ("tc", "wt", "et")])).float()
        box = [
            slice(side % 32 // 2, side % 32 // 2 + side // 32 * 32, 4) for side in image.shape[1:]
        ]
        examples.append([image[None, :, *box], target[None, :, *box]])
    torch.manual_seed(0)
    network = peers.create_bundle_network().to(memory_format=torch.channels_last_3d)
    optimizer, loss = (
        torch.optim.Adam(network.parameters(), 3e-3),
        DiceCELoss(sigmoid=True, lambda_ce=0),
    )
    for update in range(2 * UPDATES):
        image, target = examples[update % len(examples)]
        logits = network(image)
        bce = torch.nn.functional.binary_cross_entropy_with_logits(logits, target)
        (loss(logits, target) + bce).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(network.state_dict(), directory / "models/model.pt")
    return directory


def create_bundle_predictor(directory: Path) -> Predictor:
    """Return MONAI's own inference for the bundle in `directory`."""
    from monai.bundle import ConfigParser
    from monai.transforms import SaveImage

    config = json.loads((directory / "configs/inference.json").read_text())
    network, prepare, infer = map(ConfigParser(config).get_parsed_content, list(config))
    network.eval().load_state_dict(torch.load(directory / "models/model.pt"))

    @torch.inference_mode()
    def segment(case: Case, out: Path) -> Path:
        image = prepare({"image": [case.sequences[name] for name in ORDER]})["image"]
        tc, wt, et = (infer(image[None], network)[0].sigmoid() > 0.5).split(1)
        labels = torch.where(et, 3, torch.where(tc, 1, torch.where(wt, 2, 0)))
        save = SaveImage(output_dtype="uint8", print_log=False)
        save(labels, filename=str(out / case.id))
        return out / f"{case.id}.nii.gz"

    return segment


def predict_and_save(model: Model, case: Case, out: Path) -> None:
    """Segment without removing small components, which the other tools keep."""
    model.predict(case, keep_specks=True).save(out, overwrite=True)


def compare_predictors(
    tool: Predictor, models: dict[str, Model], cases: list[Case], work: Path
) -> Iterator[str]:
    """Yield each model's agreement with `tool`, and both times, as table cells."""
    tool_seconds = median(measure_seconds(partial(tool, case, work)) for case in cases)
    for precision, model in models.items():
        durations, agreement, brain_agreement, accuracy = [], [], [], []
        for case in cases:
            durations.append(measure_seconds(partial(predict_and_save, model, case, work / "ours")))
            expected = decode_labels(read_labels(work / f"{case.id}.nii.gz")[0], "brats2023")
            actual = zoo.open_result(work / "ours", case.id).masks
            brain = nib.Nifti1Image.from_filename(str(case.sequences["flair"])).get_fdata() != 0
            agreement += [compute_dice(actual[region], expected[region]) for region in expected]
            brain_agreement += [
                compute_dice(actual[region], expected[region] & brain) for region in expected
            ]
            accuracy.append(compute_dice(expected["wt"], read_labels(get_reference(case))[0] > 0))
        scores = (fmean(agreement), fmean(brain_agreement), min(brain_agreement), fmean(accuracy))
        zoo_seconds = median(durations)
        times = f"{tool_seconds:.1f} | {zoo_seconds:.1f} | {tool_seconds / zoo_seconds:.1f}×"
        yield f"{precision} | {' | '.join(f'{score:.3f}' for score in scores)} | {times}"


def main() -> None:
    """Train, import and compare each model, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", type=int, default=2)
    parser.add_argument("--mirror", action="store_true", help="as nnU-Net does by default")
    parser.add_argument("--only", default="", help="the rows whose titles contain this")
    parser.add_argument("--precisions", nargs="+", default=["auto", "int8"])
    arguments = parser.parse_args()
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(arguments.work / name)
    warnings.simplefilter("ignore")
    training, testing = (
        [
            case
            for case in find_labelled_cases([arguments.data / part], None)
            if "BraTS2021" in case.id
        ]
        for part in ("train", "val")
    )
    directories = {
        title: train_nnunet(training[:8], *options) for title, options in NNUNETS.items()
    }
    directories["MONAI's BraTS bundle"] = train_bundle(training[:20], arguments.work / "bundle")
    rows = ["| Model | Precision | Dice | In the brain | Lowest | Its own WT | Its tool | Ours | |"]
    for title, directory in directories.items():
        if arguments.cases and arguments.only in title:
            zoo.import_model(directory, arguments.work / "imported")
            is_nnunet = title in NNUNETS
            tool = (
                create_nnunet_predictor(directory, arguments.mirror)
                if is_nnunet
                else create_bundle_predictor(directory)
            )
            load = partial(zoo.load, arguments.work / "imported", device="cpu")
            options = {"mirror": arguments.mirror} if is_nnunet else {}
            models = {name: load(precision=name, **options) for name in arguments.precisions}
            actual = compare_predictors(tool, models, testing[: arguments.cases], arguments.work)
            rows += [f"| {title} | {cells} |" for cells in actual]
    print("\n".join(rows))


if __name__ == "__main__":
    main()
