"""The saved page, in a real browser."""

import shutil

import pytest
import torch
from torch import nn

import zfx
from tests.zfx.report.models import Block, Gate, Stack

ODD_NAME = """</script><img src=x onerror="window['ran']=1"><!--&amp;{{data}}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def show(browser, tmp_path):
    page, problems, requests = browser.new_page(viewport={"width": 1280, "height": 1000}), [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def load(report):
        report.save(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield load
    page.close()
    assert problems == []
    assert requests == [(tmp_path / "report.html").as_uri()]


def point_at(page, stream, index):
    """Moves the mouse to the middle of one task, and gives the task."""
    x, y, task = page.evaluate(
        """([stream, index]) => {
            const task = data.streams[stream].at(index), box = canvas.getBoundingClientRect();
            const lane = Object.keys(data.streams).indexOf(stream);
            return [box.left + xOf((task[0] + task[1]) / 2), box.top + LANES_TOP + (lane + 0.4) * LANE, task];
        }""",
        [stream, index],
    )
    page.mouse.move(x, y)
    return x, y, task


def test_streams_can_be_read_zoomed_and_followed_to_their_nodes(show):
    options = {"stage": 3, "bucket_size": 9000, "offload_optimizer": "nvme", "offload_params": "cpu"}
    page = show(zfx.plan(Stack(), (torch.randn(8, 32),), world_size=4, **options))
    tasks = {"gather": "all_gather", "to_device": "prefetch", "write": "offload", "host": "update"}
    for stream, op in tasks.items():
        point_at(page, stream, 0 if stream == "host" else -1)
        assert page.inner_text("#tooltip").startswith(f"{op} layers.")
    x, y, task = point_at(page, "reduce", 1)
    pixel = "([x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    box = page.locator("#chart").bounding_box()
    assert page.evaluate(pixel, [x - box["x"], y - box["y"] - 8]) == [0xF0, 0x8C, 0x3A, 255]

    page.mouse.down()
    page.mouse.move(x + 100, y)
    page.mouse.up()
    start, stop = page.evaluate("view")
    assert task[0] < start < task[1] and stop - start < page.evaluate("data.seconds") / 5
    page.click("#reset")
    page.mouse.click(x, y)
    assert f"{task[2]} = reduce_scatter(" in page.inner_text(".row.found")


def test_a_graph_of_7000_nodes_can_be_scrolled_diffed_and_narrowed(show):
    with torch.device("meta"):
        report = zfx.plan(Stack(depth=150), (torch.empty(8, 32),), world_size=8, stage=3, bucket_size=9000)
    page = show(report)
    assert int(page.inner_text("#count").split()[0].replace(",", "")) > 7000
    page.evaluate("listing.scrollTop = listing.scrollHeight")
    page.wait_for_selector(".row:has-text('= update('):has-text('layers.149')")
    assert page.locator(".row").count() < 100

    page.click("#passes button:has-text('shard_weights')")
    page.fill("#module", "layers.14")
    page.check("#changes")
    page.fill("#search", "all_gather(")
    expected = [line for line in report.diff("shard_weights", module="layers.14").splitlines() if "all_gather(" in line]
    assert len(expected) == 3
    for row, line in zip(page.locator(".row.added, .row.removed").all(), expected, strict=True):
        assert line.startswith(" ".join(row.locator("span").all_inner_texts()[:2]))


def test_names_are_only_text(show):
    model = type(ODD_NAME, (nn.Sequential,), {})()
    model.add_module(ODD_NAME, Gate(32))
    model.add_module(f"{ODD_NAME}2", Block(32))
    page = show(zfx.plan(model, (torch.randn(8, 32),), world_size=2))
    assert page.inner_text("h1") == ODD_NAME
    assert ODD_NAME in page.inner_text("#remarks") and ODD_NAME in page.inner_text("#rows")
    point_at(page, "compute", 3)
    assert ODD_NAME in page.inner_text("#tooltip")
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None


def test_the_devices_capacity_is_a_line_at_its_height(show, tmp_path):
    inputs = (torch.randn(8, 32),)
    half = zfx.plan(Stack(), inputs, world_size=2, device="h100").peak_bytes // 2
    (tmp_path / "small.json").write_text(f'{{"base": "h100", "memory_bytes": {half}}}')
    page = show(zfx.plan(Stack(), inputs, world_size=2, device=tmp_path / "small.json"))
    pixel = "(bytes) => [...canvas.getContext('2d').getImageData(LEFT + 22, Math.round(yOf(bytes)), 1, 1).data]"
    assert page.evaluate(pixel, half) == [0xC2, 0x34, 0x34, 255]
    assert "layers.*.up" in page.inner_text("#tables")
