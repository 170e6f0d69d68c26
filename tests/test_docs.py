"""Runs the examples of README.md and docs/*.md, each page from top to bottom in its own directory.

- A `python` block runs, with `zoo` imported. Of an `sh` block, the `zoo` commands run.
- A line or statement that matches `NOT_RUNNABLE` is only parsed, as is a whole block opened with
  "```sh no-run" or "```python no-run". Parsing a command checks its options.
- A block opened with '```toml title="x.toml"' must equal that file of the repository, or if there
  is none, is written into the page's directory.

The directory holds miniature phantoms, under the names that `inputs` gives them, and training stops
after two small updates.
"""

import ast
import re
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import pytest
import typer
from synthetic_dicom import write_study

import zoo
from zoo.cli import app
from zoo.training import runner
from zoo_core.checkpoints import sources
from zoo_core.names import SEQUENCES
from zoo_core.options import merge_options
from zoo_core.testing.phantom import make_phantom_images, write_phantom

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# The Hub, a GPU, a cluster, or a shell's variable.
NOT_RUNNABLE = re.compile(r"hf:|zoo push|cuda|--scheduler|dask_jobqueue|Cluster|--compile|\$")

SHAPE = (40, 48, 36)
HELD_OUT, TRAINING = ("BraTS2021_00002", "BraTS2021_00003"), ("BraTS2021_00005",)
COHORTS = dict.fromkeys(("cohort", "BraTS2021", "val", "reference", "references"), HELD_OUT)
COHORTS["train"] = TRAINING
CASES = ("BraTS2021_00002", "case")

SHORT_RUN = {"minutes": None, "steps": 2, "validations": 1}
# The papers' own networks take minutes on a CPU.
NARROW = {
    "diffbts": {"config": {"widths": (4, 8)}, "settings": {"steps": 1, "window": None}},
    "choquet": {"config": {"width": 4}},
    "pgrnet": {"config": {"widths": (4, 4, 8, 8, 8), "key_width": 4}},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    for cohort, cases in COHORTS.items():
        for case in cases:
            write_phantom(root / cohort / case, seed=int(case[-1]), shape=SHAPE)
    for case in CASES:
        write_phantom(root / case, seed=2, shape=SHAPE)
    images = make_phantom_images(seed=2, shape=SHAPE)
    for name, letter in zip(SEQUENCES, "abcd", strict=True):
        images[name].to_filename(root / f"{name}.nii.gz")
        images[name].to_filename(root / f"{letter}.nii")
    write_study(root / "export", images)
    brain = (images["t1"].get_fdata() > 0).astype("uint8")
    nib.Nifti1Image(brain, images["t1"].affine).to_filename(root / "m.nii")
    (root / "cases.csv").write_text("id,t1,t1ce,t2,flair\n007,a.nii,b.nii,c.nii,d.nii\n")
    model = zoo.load(device="cpu")
    (root / "nnunet").mkdir()
    for case in HELD_OUT:
        model.predict(root / "cohort" / case).save(root / "out")
        other = model.predict(root / "cohort" / case, convention="msd")
        other.labels.to_filename(root / "nnunet" / f"{case}.nii.gz")
    return root


@pytest.fixture
def working_directory(inputs, tmp_path, monkeypatch):
    resolve = runner.resolve_recipe

    def resolve_short_recipe(*arguments):
        name, changes = resolve(*arguments)
        recipe = runner.get_recipe(name).changed(changes)  # the example's own options must be valid
        patches = {"size": [min(side, 32) for side in recipe.patches.size], "batch": 2}
        narrow = NARROW[name.partition("-")[0]] if name.endswith(("-paper", "-released")) else {}
        return name, merge_options(changes, SHORT_RUN | narrow | {"patches": patches})

    monkeypatch.setattr(runner, "resolve_recipe", resolve_short_recipe)
    monkeypatch.setitem(write_phantom.__kwdefaults__, "shape", SHAPE)
    monkeypatch.setattr(
        sources, "fetch_from_hub", lambda *_: pytest.fail("an example needs the Hub")
    )
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


def run_shell(code, parse_only):
    cli = typer.main.get_command(app)
    for line in code.replace("\\\n", " ").splitlines():
        if not (match := re.match(r"\s*(?:\.venv/bin/)?zoo (.*)", line)):
            continue
        name, *arguments = shlex.split(re.split(r" [|>] ", match[1])[0], comments=True)
        print(f"$ {line}")
        if not (parse_only or NOT_RUNNABLE.search(line)):
            assert not cli.main([name, *arguments], "zoo", standalone_mode=False), line
        else:
            command = cli.commands[name]
            with command.context_class(command) as context:
                command.make_parser(context).parse_args(arguments)


def run_python(code, parse_only, names):
    for statement in ast.parse(code).body:
        source = ast.unparse(statement)
        if source.startswith("from zoo") or not (parse_only or NOT_RUNNABLE.search(source)):
            print(f">>> {source}")
            exec(source, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, working_directory):
    names = {"zoo": zoo, "__name__": "example"}
    for indent, language, attributes, code in BLOCK.findall(page.read_text()):
        code = re.sub(rf"(?m)^{indent}", "", code)
        if title := re.search(r'title="(.+?)"', attributes):
            if (ROOT / title[1]).exists():
                assert code == (ROOT / title[1]).read_text(), f"{title[1]} differs from the page"
            else:
                Path(title[1]).write_text(code)
        elif language in ("sh", "bash"):
            run_shell(code, "no-run" in attributes)
        elif language == "python":
            run_python(code, "no-run" in attributes, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = BLOCK.sub("", page.read_text())
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def get_documented_names(page):
    """Return the (module, name) pairs whose stubs the page shows."""
    markers = re.findall(r"<!-- generated: stubs (\S+) (.+?) -->", (ROOT / page).read_text())
    return {(module, name) for module, names in markers for name in names.split()}


def test_plugins_import_only_documented_names():
    paths = [*ROOT.glob("plugins/*/src/**/*.py"), *ROOT.glob("examples/*/zoo_*/*.py")]
    imports = {
        (node.module, alias.name)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("zoo_core")
        for alias in node.names
    }
    assert imports and not imports - get_documented_names("docs/plugin-api.md")


def test_every_public_name_is_documented():
    names = [name for name in dir(zoo) if name != "__version__"]
    assert {("zoo", name) for name in names} <= get_documented_names("docs/api.md")
    assert {"check", "segment", "measure", "fuse", "report", "train", "open_result"} < {*names}
    assert all(callable(getattr(zoo, name)) for name in names)
