"""How long the report of 1,000 cases takes to show its first slices, in Chromium."""

import shutil
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from playwright.sync_api import sync_playwright

import zoo
from harness import Row, Setup, measure_seconds
from zoo.datasets.discovery import resolve_single_case
from zoo.outputs.result import Result
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan
from zoo_core.testing import write_phantom

CASE_COUNT = 1000


def time_report_loading(setup: Setup) -> Iterator[Row]:
    """Time opening a report. The case that opens first is real, and the rest are tiny."""
    tiny = resolve_single_case(
        write_phantom(setup.temporary_directory / "BraTS2021_90001", shape=(24, 24, 24))
    )
    for case, count, probability in ((setup.list_cases()[0], 1, 0.6), (tiny, CASE_COUNT - 1, 1)):
        scan = read_scan(case, check_content=False)
        reference = read_reference(case, scan)
        maps = {region: mask * np.float32(probability) for region, mask in reference.items()}
        for number in range(count):
            renamed_scan = replace(scan, case=replace(case, id=f"{case.id}{number}", patient=""))
            Result(renamed_scan, maps, identity={"model": "the reference"}).save(
                setup.temporary_directory / "out"
            )
    file = zoo.report(setup.temporary_directory / "out").path
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )

        def time_one_load() -> float:
            tab = browser.new_context().new_page()
            return measure_seconds(
                lambda: (tab.goto(file.as_uri()), tab.wait_for_function("view.volume !== null"))
            )

        yield Row(
            f"A report of {CASE_COUNT:,} cases opens",
            statistics.median(time_one_load() for _ in range(3)),
        )
