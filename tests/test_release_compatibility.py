"""Release 0.1.0+src (commit 8e091e2): its documented names, a checkpoint and an output directory.

That release wrote the files under `released/0.1.0+src`. The checkpoint is an untrained network of
width 2. The output directory holds one failed case and one whose prediction is three nested cubes.
"""

import annotationlib
import csv
import gzip
import hashlib
import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo
from zoo_core.testing import write_phantom

FIXTURES = Path(__file__).parent / "released/0.1.0+src"
CHECKPOINT_DIGEST = "663195c7db05c6fcc539a503e568d8a7745e41bc96ef5fbda97753ce9764e1dd"
SHAPE, CENTRE = (40, 48, 36), (20, 24, 17)
HALF_SIDES = {"wt": 6, "tc": 5, "et": 4}

# From that release's docs/api.md. Never remove a name without an upgrade step in the changelog.
DOCUMENTED_NAMES = {
    "zoo": "list_models load ensemble evaluate check segment fuse measure report train "
    "import_model export open_result ZooError",
    "zoo_core.cases": "Case",
    "zoo_core.cases.description": "depth_named",
    "zoo_core.cases.readers": "Reader Found",
    "zoo_core.cases.roles": "sequence_named",
    "zoo_core.checkpoints.card": "text",
    "zoo_core.checkpoints.checkpoint": "Checkpoint",
    "zoo_core.checkpoints.config": "MOST_MEMBERS Config Network EnsembleConfig About Subset ALL",
    "zoo_core.checkpoints.foreign": "Foreign",
    "zoo_core.checkpoints.sources": "fetch",
    "zoo_core.checkpoints.upload": "push",
    "zoo_core.checkpoints.weights": "pack unpack",
    "zoo_core.errors": "ZooError CaseError CheckpointError PluginError unknown_name some",
    "zoo_core.files": "atomic",
    "zoo_core.hookspecs": "hookimpl Spec ModelSpec ReaderSpec WriterSpec ImporterSpec "
    "zoo_architectures zoo_samplers zoo_aggregators zoo_recipes zoo_models zoo_readers "
    "zoo_preparers zoo_writers zoo_importers",
    "zoo_core.images.geometry": "Margins",
    "zoo_core.images.labels": "encode",
    "zoo_core.images.nifti": "Volume open_nifti MAX_VOXELS by",
    "zoo_core.images.placed": "Placed",
    "zoo_core.images.resampling": "resample",
    "zoo_core.images.sources": "Source",
    "zoo_core.inference.aggregators": "aggregator_named",
    "zoo_core.interfaces": "Segmenter Run Sampler Aggregator Denoiser Level Estimate",
    "zoo_core.names": "SEQUENCES REGIONS regions_shown",
    "zoo_core.networks.hardware": "tune",
    "zoo_core.networks.layers": "norm_layer Norm in_slabs max_pool",
    "zoo_core.networks.norms": "in_pieces moments_of scale_and_shift",
    "zoo_core.networks.tiling": "tiled Tiling round_up padded blended Box widen inside arrange",
    "zoo_core.options": "Options",
    "zoo_core.registry": "installed",
    "zoo_core.results.display": "COLOURS",
    "zoo_core.results.saved": "SavedResult",
    "zoo_core.scans.normalisation": "Preprocessing",
    "zoo_core.scans.preparers": "Registration View BrainExtraction",
    "zoo_core.testing": "check_segmenter check_sampler check_aggregator check_recipe "
    "write_phantom untrained",
    "zoo_core.training.recipe": "Recipe Patches Augmentation Loss Stage STRONG CLINICAL",
}
DOCUMENTED_MEMBERS = {
    "cases:Case": "id sequences patient visit",
    "cases.readers:Reader": "read find",
    "checkpoints.checkpoint:Checkpoint": "config digest members files",
    "checkpoints.foreign:Foreign": "files read notes",
    "hookspecs:Spec": "name target summary",
    "hookspecs:ModelSpec": "name source summary sha256 rank survives_missing",
    "hookspecs:ReaderSpec": "name target summary endings",
    "hookspecs:WriterSpec": "name target summary file",
    "hookspecs:ImporterSpec": "name target summary marker",
    "images.sources:Source": "files open digest entry",
    "interfaces:Aggregator": "needs_fit fit fuse_steps explain",
    "interfaces:Run": "generator details margins",
    "interfaces:Segmenter": "Config Settings multiple forward segment dense training_pass inherit "
    "study explain bears_int8 may_differ",
    "options:Options": "parse changed",
}
DOCUMENTED_PARAMETERS = {
    "zoo:load": "name device",
    "zoo:ensemble": "models aggregator stand_ins device name",
    "zoo:evaluate": "predictions references protocol prediction_labels reference_labels "
    "tolerance_mm",
    "zoo:check": "inputs",
    "zoo:segment": "inputs out model",
    "zoo:fuse": "folders out",
    "zoo:measure": "out",
    "zoo:report": "out reference",
    "zoo:train": "recipe data out val folds parent changes weights",
    "zoo:import_model": "source out name order regions orientation",
    "zoo:export": "model out",
    "zoo:open_result": "out case",
    "zoo_core.checkpoints.sources:fetch": "name",
    "zoo_core.checkpoints.upload:push": "checkpoint repo public license credit",
    "zoo_core.files:atomic": "path",
    "zoo_core.networks.hardware:tune": "network device",
    "zoo_core.testing:untrained": "recipe seed",
    "zoo_core.testing:write_phantom": "folder seed shape",
}
MODEL_MEMBERS = "predict module save name identity option_names checkpoint"
RESULT_MEMBERS = "labels probabilities uncertainty volumes_ml lesions review_score warnings"


def find_missing_attributes(target, names):
    fields = getattr(target, "__dataclass_fields__", {})
    return [name for name in names.split() if name not in fields and not hasattr(target, name)]


@pytest.mark.parametrize(("module", "names"), DOCUMENTED_NAMES.items(), ids=DOCUMENTED_NAMES)
def test_documented_names_import(module, names):
    assert not find_missing_attributes(pkgutil.resolve_name(module), names)


@pytest.mark.parametrize(("path", "names"), DOCUMENTED_MEMBERS.items(), ids=DOCUMENTED_MEMBERS)
def test_documented_classes_keep_their_members(path, names):
    assert not find_missing_attributes(pkgutil.resolve_name(f"zoo_core.{path}"), names)


@pytest.mark.parametrize("path", DOCUMENTED_PARAMETERS)
def test_documented_functions_keep_their_parameter_names(path):
    function = pkgutil.resolve_name(path)
    parameters = inspect.signature(
        function, annotation_format=annotationlib.Format.STRING
    ).parameters
    assert set(DOCUMENTED_PARAMETERS[path].split()) <= parameters.keys()


def test_models_and_results_keep_their_members(phantom):
    model = zoo.load(FIXTURES / "checkpoint", device="cpu")
    ensemble = zoo.ensemble([model], device="cpu")
    result = model.predict(phantom, check_content=False)
    assert not find_missing_attributes(model, MODEL_MEMBERS)
    assert not find_missing_attributes(ensemble, f"{MODEL_MEMBERS} fit explain")
    assert not find_missing_attributes(result, f"{RESULT_MEMBERS} save plot")
    assert not find_missing_attributes(
        pkgutil.resolve_name("zoo_core.registry:installed")(), "resolve"
    )


@torch.no_grad()
def test_released_checkpoint_keeps_its_digest_and_output(tmp_path):
    model = zoo.load(FIXTURES / "checkpoint", device="cpu")
    output = model.module()(torch.sin(torch.arange(4.0 * 16**3)).reshape(1, 4, 16, 16, 16))
    assert model.checkpoint.digest == CHECKPOINT_DIGEST
    assert np.allclose(output.mean((0, 2, 3, 4)), [0.447691, 0.589589, 0.606668], atol=1e-4)
    assert np.allclose(output.std((0, 2, 3, 4)), [0.069038, 0.113771, 0.132602], atol=1e-4)
    assert zoo.load(model.save(tmp_path / "copy")).checkpoint.digest == CHECKPOINT_DIGEST


def make_cube(region):
    cube = np.zeros(SHAPE, bool)
    cube[*(slice(index - HALF_SIDES[region], index + HALF_SIDES[region]) for index in CENTRE)] = 1
    return cube


def make_released_arrays():
    cubes = {region: make_cube(region) for region in HALF_SIDES}
    labels = np.select([cubes["et"], cubes["tc"], cubes["wt"]], [4, 1, 2]).astype("u1")
    return {
        "out/p0.nii.gz": labels,
        "out/uncertainty/p0.nii.gz": cubes["wt"] * np.float32(0.7219281),
        **{f"out/probabilities/p0_{r}.nii.gz": cube * np.float32(0.8) for r, cube in cubes.items()},
    }


@pytest.fixture
def output_directory(tmp_path):
    """Restore the release's files, and update the absolute paths and file hashes in them.

    A file's hash depends on the compressor and on `tmp_path`. Its other content is the release's.
    """
    stored = json.loads((FIXTURES / "output_directory.json").read_text())
    replacements = {"{root}": tmp_path.as_posix()}

    def write_file(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        if name in stored["sha256"]:
            replacements[stored["sha256"][name]] = hashlib.sha256(content).hexdigest()

    for path in sorted(write_phantom(tmp_path / "cohort/p0", seed=0, shape=SHAPE).iterdir()):
        write_file(f"cohort/p0/{path.name}", path.read_bytes())
    for name, array in make_released_arrays().items():
        content = bytes.fromhex(stored["nifti_headers"][name]) + array.tobytes(order="F")
        assert hashlib.sha256(content).hexdigest() == stored["uncompressed_sha256"][name], name
        write_file(name, gzip.compress(content))
    for name, text in stored["text_files"].items():
        for old, new in replacements.items():
            text = text.replace(old, new)
        write_file(name, text.encode())
    return tmp_path / "out"


def test_released_result_opens_with_all_its_parts(output_directory):
    result, expected = zoo.open_result(output_directory, "p0"), make_released_arrays()
    assert not find_missing_attributes(result, f"{RESULT_MEMBERS} path edited record")
    assert not result.edited
    assert (result.record.weights, result.review_score) == (CHECKPOINT_DIGEST, 0.2889)
    assert result.volumes_ml == {"wt": 1.728, "tc": 1.0, "et": 0.512}
    assert [lesion["centre_mm"] for lesion in result.lesions] == [[-19.5, 23.5, 16.5]]
    assert np.array_equal(result.labels.dataobj, expected["out/p0.nii.gz"])
    assert np.array_equal(result.uncertainty.dataobj, expected["out/uncertainty/p0.nii.gz"])
    for region in HALF_SIDES:
        probabilities = expected[f"out/probabilities/p0_{region}.nii.gz"]
        assert np.array_equal(result.probabilities[region].dataobj, probabilities)


def test_measure_reproduces_the_released_tables(output_directory):
    def read_rows(name):
        return list(csv.DictReader((output_directory / name).read_text("utf-8-sig").splitlines()))

    expected = {name: read_rows(name) for name in ("volumes.csv", "lesions.csv")}
    zoo.measure(output_directory)
    assert [row["status"] for row in expected["volumes.csv"]] == ["done", "failed"]
    for name, expected_rows in expected.items():
        for expected_row, row in zip(expected_rows, read_rows(name), strict=True):
            assert {column: row[column] for column in expected_row} == expected_row
    assert zoo.report(output_directory).path.is_file()
