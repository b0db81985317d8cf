import contextlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from profiles import HOSTILE, SLOW_OP, data_bound, hostile_files, invented, read_until_tuned
from support import first_column, numbers

import mdpipe as ds
from mdpipe._report import page as report
from mdpipe._report import saved

pytestmark = pytest.mark.slow

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# Whether a chart's canvas holds a pixel of the colour that a CSS variable names.
PAINTED = """(canvas, name) => {
  const hex = getComputedStyle(document.body).getPropertyValue(name);
  const rgb = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((_, at) => at % 4 == 0 && rgb.every((part, by) => Math.abs(data[at + by] - part) < 3));
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield launched
        launched.close()


@contextlib.contextmanager
def opened(browser, path, **options):
    """A page that must make no request and no complaint."""
    noise, requests = [], []
    with contextlib.closing(browser.new_page(**options)) as page:
        page.on("console", lambda said: said.type == "error" and noise.append(said.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("dialog", lambda dialog: (noise.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(path).as_uri())
        yield page
    assert noise == [] and requests == [Path(path).as_uri()]


def test_a_real_run_shows_its_bottleneck_and_decisions(browser, tmp_path):
    ds.config.set_enable_autotune(True)
    dataset = data_bound(hostile_files(tmp_path), name=HOSTILE)
    with ds.Profiler(tmp_path / "run.html") as profiler:
        with dataset.create_tuple_iterator() as iterator:
            read_until_tuned(iterator)
        first_column(numbers(5))
    decisions = saved.load(profiler.samples_path).pipelines[0].decisions

    with opened(browser, tmp_path / "run.html", color_scheme="light") as page:
        assert page.locator("section").count() == 2
        first = page.locator("section").first
        assert first.locator("h1").inner_text() == "Data is the bottleneck"
        assert first.locator(".bottleneck h3").inner_text() == SLOW_OP
        assert first.locator(".decisions td:last-child").all_inner_texts() == [d.reason for d in decisions]
        assert decisions

        assert first.locator(".bottleneck .caption").text_content() == HOSTILE
        source, counting = first.locator(".caption").all_text_contents()[:2]
        assert "<img src=y onerror=alert(2)>" in source and repr(HOSTILE) in counting
        assert page.locator("img").count() == 0

        assert first.locator("canvas").count() == 6
        workers = first.locator(".chart", has_text="Workers").first
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            canvas = workers.locator("canvas").element_handle()
            page.evaluate(
                "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
            )
            assert canvas.evaluate(PAINTED, "--line2")
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2

        first.locator("button").click()
        first.locator("button", has_text="ed").wait_for()


def test_hostile_op_names_stay_text_in_the_legend_and_the_tip_on_a_narrow_screen(browser, tmp_path):
    names = [f"{HOSTILE}{at}" for at in range(3)]
    profile = invented(tmp_path / "x.json", 100, decide_every=50, names=names).snapshot()
    (tmp_path / "x.html").write_text(report.render(profile), encoding="utf-8")
    with opened(browser, tmp_path / "x.html", viewport={"width": 420, "height": 800}) as page:
        assert page.locator(".op h3").all_text_contents() == [*names, "Trainer"]
        assert page.locator(".branches > .chain").count() == 2
        assert "remote worker" in page.locator(".bottleneck").inner_text()
        chart = page.locator(".chart").nth(1)
        assert chart.locator(".u-label").all_text_contents()[1:] == names
        chart.locator(".u-over").hover()  # its middle, where the first decision is
        assert chart.locator(".tip").inner_text().endswith(f"1 → 2: {names[2]} 50")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_the_wheel_holds_the_pages_assets(tmp_path):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "mdpipe", tmp_path / "mdpipe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."], cwd=tmp_path, check=True)
    assets = {
        str(path.relative_to(root)) for path in root.glob("mdpipe/_report/assets/**/*") if path.is_file()
    }
    assert "mdpipe/_report/assets/uplot/LICENSE" in assets
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert assets <= set(wheel.namelist())
