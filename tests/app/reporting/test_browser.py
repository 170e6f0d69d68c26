"""The page, opened from disk in headless Chromium with no network."""

import json
import re
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

import zoo
from zoo.datasets.discovery import resolve_single_case
from zoo.outputs.result import Result
from zoo.preprocessing.scan import read_scan
from zoo_core.names import REGIONS, SEQUENCES
from zoo_core.testing.phantom import SMALL_SHAPE, make_phantom_images

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

# The box around the mask's yellow, as fractions of a canvas, with the canvas's size.
FIND_MASK_BOX = """canvas => {
    const { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    const box = [1, 1, 0, 0];
    for (let i = 0; i < data.length; i += 4) {
        if (data[i + 1] < data[i + 2] + 45) continue;
        [((i / 4) % width) / width, i / 4 / width / height].forEach((at, axis) => {
            box[axis] = Math.min(box[axis], at);
            box[axis + 2] = Math.max(box[axis + 2], at);
        });
    }
    return [...box, width, height];
}"""


@pytest.fixture(scope="module")
def tab():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS)
        page = browser.new_context(offline=True, viewport={"width": 1024, "height": 768}).new_page()
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda r: r.url.startswith("file:") or page.errors.append(r.url))
        yield page


@pytest.fixture
def page(tab):
    yield tab
    tab.evaluate("localStorage.clear()")
    tab.goto("about:blank")
    errors, tab.errors = tab.errors, []
    assert not errors


@pytest.fixture(scope="module")
def cohort(make_results, tmp_path_factory):
    """Shared, so never changed."""
    return zoo.report(make_results(tmp_path_factory.mktemp("report"))).path


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """Two visits, of 2 mm slices stored from the top down. Each has a hollow cube on the right."""
    root = tmp_path_factory.mktemp("visits")
    for visit, shift in (("ses-2", 0), ("ses-10", 15)):
        files = {name: root / f"{visit}_{name}.nii" for name in SEQUENCES}
        for name, image in make_phantom_images(shape=SMALL_SHAPE).items():
            thick = image.slicer[:, :, ::-2]
            affine = nib.affines.from_matvec(np.eye(3), [shift, 0, shift]) @ thick.affine
            nib.save(nib.Nifti1Image(thick.get_fdata(), affine), files.get(name, root / "seg.nii"))
        case = replace(resolve_single_case(**files), id=f"ann_{visit}", patient="ann", visit=visit)
        scan = read_scan(case, check_content=False)
        tumour = np.zeros(scan.brain.shape, np.float32)
        tumour[26:38, 30:42, 20:32] = 1  # In RAS: on the right, at the front, and high up.
        tumour[29:35, 33:39, 22:30] = 0
        tumour[8:15, 12:19, 10:18] = bool(shift)
        Result(scan, dict.fromkeys(REGIONS, tumour), identity={}).save(root / "out")
    return zoo.report(root / "out").path


def open_page(page, path, address=""):
    page.goto(path.as_uri() + address)
    wait_until_loaded(page)


def wait_until_loaded(page):
    page.wait_for_function("view.volume !== null")


def get_visible_ids(page):
    return page.locator("#cohort tr:visible .name").all_inner_texts()


def read_cursor(page):
    """The voxel and the millimetres that the page shows."""
    numbers = [float(n) for n in re.findall(r"-?[\d.]+", page.inner_text("#cursor"))]
    return [int(n) for n in numbers[:3]], numbers[3:]


def press_keys(page, *pressed):
    for key in pressed:
        page.keyboard.press(key)


def test_the_table_sorts_filters_and_opens_cases(page, cohort):
    open_page(page, cohort)
    assert get_visible_ids(page) == ["p4", "p2", "p10", "p1"] and page.inner_text("#name") == "p2"
    assert "trained on" in page.inner_text("#cohort tbody tr:last-child")
    page.click("#cohort th:has-text('Case')")
    assert get_visible_ids(page) == ["p1", "p2", "p4", "p10"]
    page.click("#cohort th:has-text('Dice')")
    assert get_visible_ids(page) == ["p1", "p10", "p2", "p4"]
    press_keys(page, "p")
    assert (page.inner_text("#name"), page.inner_text("#position")) == ("p10", "2 of 4")
    for text, expected in ((" P10 ", ["p10"]), ("q", []), ("failed", ["p4"]), ("FLAIR", ["p4"])):
        page.fill("#filter", text)
        assert get_visible_ids(page) == expected and page.is_visible("#no-match") == (not expected)
    page.click("#cohort tr:visible .name")
    assert "Missing flair" in page.inner_text("#messages") and page.is_hidden("#viewer")


def test_a_link_back_and_reloading_keep_the_patient(page, cohort):
    open_page(page, cohort, "#case=p10")
    press_keys(page, "n")
    page.reload()
    assert page.inner_text("#name") == "p1"
    page.click("[data-tab=scores]")
    assert page.locator("#plots circle").count() == 3 * 9 + 3
    page.locator("#plots circle:has-text('p2:')").last.click()
    assert page.inner_text("#name") == "p2" and page.is_visible("#cohort")
    for _ in range(3):
        page.go_back()
    page.wait_for_selector("#name:text-is('p10')")
    page.goto(f"{cohort.as_uri()}#case=nobody")
    page.wait_for_selector("#name:text-is('No such case')")
    assert page.is_hidden("#viewer") and page.is_hidden("#measurements")


def test_verdicts_persist_and_reach_the_table(page, cohort, tmp_path):
    note = '=2, "axe" n/a'
    open_page(page, cohort)
    press_keys(page, "c", "t")
    page.keyboard.type(note)
    press_keys(page, "Enter", "n", "x", "x", "n")
    page.click("[data-verdict=accepted]")
    page.goto("about:blank")
    open_page(page, cohort)
    assert page.input_value("#note") == note and "2 of 4" in page.inner_text("#reviewed")
    for verdict, expected in (("to correct", ["p2"]), ("", ["p4", "p10"])):
        page.select_option("#verdict-filter", verdict)
        assert get_visible_ids(page) == expected
    with page.expect_download() as download:
        page.click("#export")
    out = shutil.copytree(cohort.parent, tmp_path / "out")
    rows = zoo.measure(out, verdicts=download.value.path()).rows
    assert [(row["verdict"], row["verdict_note"]) for row in rows] == [
        *(("accepted", None), (None, None), ("to correct", note), (None, None))
    ]
    page.evaluate("localStorage.clear()")  # as in another browser
    open_page(page, zoo.report(out).path)
    assert page.input_value("#note") == note and "2 of 4" in page.inner_text("#reviewed")


def test_every_control_changes_the_image_and_reset_undoes_it(page, cohort):
    open_page(page, cohort)
    image = "document.querySelector('#axial canvas').toDataURL()"
    seen = [page.evaluate(image)]
    for key in ("2", "m", "r", "u", "l", "+", "Shift+ArrowLeft", "+", "-", "e", "e", "0"):
        press_keys(page, key)
        seen.append(page.evaluate(image))
        assert seen[-1] != seen[-2], key
    for slider in ("#brightness", "#contrast"):
        page.fill(slider, "40")
        assert page.evaluate(image) not in seen
        page.click("#reset")
        assert page.evaluate(image) == seen[-1]


def test_arrows_and_wheels_move_the_files_own_slices(page, visits):
    open_page(page, visits, "#case=ann_ses-2")
    (i, j, k), mm = read_cursor(page)
    affine = nib.load(visits.parent / "ann_ses-2.nii.gz").affine
    assert mm == pytest.approx(nib.affines.apply_affine(affine, [i, j, k]), abs=0.06)
    assert page.inner_text("#axial span") == f"Axial {k}"
    page.focus("#coronal input")
    press_keys(page, "ArrowUp", "ArrowUp")
    page.focus("#reset")
    press_keys(page, "ArrowRight")
    assert read_cursor(page)[0] == [i, j + 3, k]
    dispatch_wheel = "(c, all) => all.forEach(one => c.dispatchEvent(new WheelEvent('wheel', one)))"
    canvas = page.locator("#axial canvas")
    canvas.evaluate(dispatch_wheel, [{"deltaY": -4}] * 30 + [{"deltaY": -120}])
    press_keys(page, "ArrowDown")
    assert read_cursor(page)[0] == [i, j + 3, k + 2]
    canvas.evaluate(dispatch_wheel, [{"deltaY": -10, "ctrlKey": True}])
    zoom = page.evaluate("view.zoom")
    box, fingers = canvas.bounding_box(), page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", [50, 90]), ("touchMove", [30, 110]), ("touchEnd", [])):
        points = [{"x": box["x"] + x, "y": box["y"] + 99, "id": n} for n, x in enumerate(apart)]
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert zoom > 1 and page.evaluate("view.zoom") == pytest.approx(2 * zoom)
    assert read_cursor(page)[0] == [i, j + 3, k + 2]


def test_a_jump_lands_inside_a_hollow_lesion_with_the_right_side_on_the_left(page, visits):
    open_page(page, visits, "#case=ann_ses-2")
    page.click("#lesions button")
    assert nib.load(visits.parent / "ann_ses-2.nii.gz").dataobj[tuple(read_cursor(page)[0])] == 4
    for canvas in page.locator("#planes canvas").all():
        left, top, right, bottom, width, height = canvas.evaluate(FIND_MASK_BOX)
        assert 0.1 < left < right < 0.5 and 0 < top < bottom < 0.5
        assert (right - left) * width == pytest.approx((bottom - top) * height, rel=0.2)


def test_visits_lie_side_by_side_and_scroll_together(page, visits):
    pytest.importorskip("zoo_clinical")
    open_page(page, visits, "#case=ann_ses-10")
    press_keys(page, "v")
    page.wait_for_selector(".visits figure")
    press_keys(page, "ArrowUp")
    first, second = page.locator("figcaption").all_inner_texts()
    assert first.startswith("Visit 1 · ses-2 · Axial") and first[-2:] == second[-2:]
    before, after = (
        canvas.evaluate(FIND_MASK_BOX) for canvas in page.locator("#planes canvas").all()
    )
    assert before[:2] == pytest.approx(after[:2], abs=0.03) and before[0] < 0.5
    assert re.search("ses-2 → ses-10: .* 1 new lesion", page.inner_text("#changes"))
    assert page.locator("#timeline circle").count() == 2 * 4


def test_printing_gives_one_page_about_one_patient(page, cohort, tmp_path):
    open_page(page, cohort, "#case=p10")
    page.emulate_media(media="print")
    page.wait_for_selector("#sheet canvas")
    text = page.inner_text("body") + page.title()
    assert set(re.findall(r"\bp\d+", text)) == {"p10"} and "Enhancing tumour" in text
    fits = "queryAll('#sheet canvas').map(c => getComputedStyle(c).objectFit)"
    assert page.evaluate(fits) == ["contain"] * 3
    page.emulate_media(media="null")
    for paper in ({"format": "A4"}, {"format": "Letter", "landscape": True}):
        pdf = page.pdf(**paper)
        assert len(re.findall(rb"/Type /Page\b", pdf)) == 1 and b"/Subtype /Image" in pdf


def test_odd_and_long_names_stay_text_and_fit(page, out):
    markup = "</script><b id=bold>'\"&amp;{{ 1 }}"
    name = "<b id=bold>#'%20+&view=scores 脑" + "_long" * 20
    for ending in (".json", ".nii.gz"):
        (out / f"p1{ending}").rename(out / f"{name}{ending}")
    (out / "failures.json").write_text(json.dumps([{"case": markup, "error": markup}]))
    open_page(page, zoo.report(out).path)
    assert get_visible_ids(page) == [markup, "p2", "p10", name]
    page.locator(".name").first.click()
    assert page.inner_text("#name") == page.inner_text("#messages") == markup
    page.locator(".name").last.click()
    page.reload()
    wait_until_loaded(page)
    assert page.inner_text("#name") == name and page.locator("#bold").count() == 0
    too_wide = (
        "queryAll('body, body *').filter(e => e.clientWidth && e.scrollWidth > e.clientWidth + 1)"
    )
    for width, height in ((768, 1024), (1024, 768)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(f"{too_wide}.map(e => e.outerHTML.slice(0, 60))") == []

    shutil.rmtree(out / "report_files")
    page.click("#previous")
    page.wait_for_selector("#messages :text('Keep the directory report_files')")
    assert page.is_hidden("#viewer")


def export_and_import(page, output_directory):
    with page.expect_download() as download:
        page.click("#export")
    rows = zoo.measure(output_directory, verdicts=download.value.path()).rows
    return {row["case"]: (row["verdict"], row["verdict_note"]) for row in rows}


def test_an_old_export_does_not_undo_a_newer_verdict(page, out):
    open_page(page, zoo.report(out).path)
    press_keys(page, "a")
    export_and_import(page, out)
    colleague = page.context.browser.new_context().new_page()
    open_page(colleague, zoo.report(out).path)
    press_keys(colleague, "x")
    colleague.fill("#note", "misses the core")
    export_and_import(colleague, out)
    colleague.context.close()
    press_keys(page, "n", "a")
    verdicts = export_and_import(page, out)
    assert verdicts["p2"] == ("rejected", "misses the core") and verdicts["p10"][0] == "accepted"
    page.goto("about:blank")
    open_page(page, zoo.report(out).path)
    assert page.inner_text("[aria-current] .verdict") == "rejected"
    assert page.input_value("#note") == "misses the core"


def test_an_unexported_note_survives_a_correction_as_outdated(page, out):
    open_page(page, zoo.report(out).path)
    press_keys(page, "c")
    page.fill("#note", "remove the vessel")
    image = nib.load(out / "p2.nii.gz")
    nib.save(nib.Nifti1Image(np.minimum(image.dataobj, 2), None, image.header), out / "p2.nii.gz")
    page.goto("about:blank")
    open_page(page, zoo.report(out).path, "#case=p2")
    assert page.inner_text("[aria-current] .verdict") == "outdated"
    assert page.input_value("#note").endswith("to correct. remove the vessel")
    assert export_and_import(page, out)["p2"] == ("outdated", page.input_value("#note"))


def test_a_verdict_goes_to_the_highlighted_case(page, cohort, visits):
    open_page(page, cohort)
    page.fill("#filter", "p10")
    press_keys(page, "Enter", "a")
    assert page.inner_text("#name") == "p10" and "1 of 4" in page.inner_text("#reviewed")
    assert page.inner_text("[aria-current] .verdict") == "accepted"
    open_page(page, visits, "#case=ann_ses-2&view=visits")
    page.locator("#planes canvas").last.click()
    press_keys(page, "x")
    assert page.inner_text("[aria-current] .name") == page.inner_text("#name") == "ann_ses-10"
    assert page.locator(".verdict:text-is('rejected')").count() == 1
    assert page.inner_text("[aria-current] .verdict") == "rejected"


def test_arrows_move_a_focused_slider_and_the_list_is_one_tab_stop(page, cohort):
    open_page(page, cohort)
    cursor = read_cursor(page)
    for slider, expected in (("#brightness", "1"), ("#contrast", "1"), ("#opacity", "0.4")):
        page.focus(slider)
        press_keys(page, "ArrowRight")
        assert page.input_value(slider) == expected and read_cursor(page) == cursor
    page.focus("[aria-current] .name")
    press_keys(page, "Tab")
    assert page.evaluate("document.activeElement.id") == "export"


def test_volumes_and_changes_of_all_visits_fit_a_small_screen(page, visits):
    page.set_viewport_size({"width": 1024, "height": 768})
    open_page(page, visits, "#case=ann_ses-10&view=visits")
    assert re.search(r"WT [\d.]+ mL \(\+[\d.]+%\).*from nadir: WT \+", page.inner_text("#changes"))
    for selector in ("#changes", "#planes"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= 768
