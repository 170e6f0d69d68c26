import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from zoo.datasets.discovery import resolve_single_case
from zoo.outputs.result import Result
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan
from zoo_core.testing.phantom import SMALL_SHAPE, write_phantom


@pytest.fixture(scope="session")
def make_results():
    """Three results beside their `scans`: p1 is confident, p2 uncertain, p10 between. p4 failed."""

    def make(root):
        for name, blur in {"p1": 0.3, "p2": 1.5, "p10": 0.8}.items():
            directory = write_phantom(root / "scans" / name, seed=int(name[1:]), shape=SMALL_SHAPE)
            scan = replace(
                read_scan(resolve_single_case(directory), check_content=False), content_checked=True
            )
            reference = read_reference(scan.case, scan)
            maps = {
                r: ndimage.gaussian_filter(m.astype(np.float32), blur) for r, m in reference.items()
            }
            details = {"trained_on_it": name == "p1"}
            result = Result(scan, maps, identity={"model": "oracle"}, details=details)
            result.save(root / "out", uncertainty=name == "p2")
        failures = [{"case": "p4", "error": "p4: Missing flair."}]
        (root / "out" / "failures.json").write_text(json.dumps(failures))
        return root / "out"

    return make


@pytest.fixture
def out(make_results, tmp_path):
    return make_results(tmp_path)
