"""The HTML report, in a real browser."""

import shutil
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from models import cnn, hugging_face, texts
from playwright.sync_api import sync_playwright
from samples import changed, orders, sensors, stores

import rangead

HOSTILE = "<img src=x onerror=document.title='hacked'>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    def open_page():
        page, events = browser.new_page(viewport={"width": 420, "height": 800}), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert [event for event in events if not event.startswith("data:")] == [page.url]
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        assert "nan" not in "".join(page.locator("svg").evaluate_all("all => all.map(svg => svg.innerHTML)"))
        return page

    return open_page


def test_a_table_from_the_command_line(cli, show):
    orders().rename({"city": HOSTILE}).write_csv("normal.csv")
    new = changed(orders(200, seed=1), 6, city=HOSTILE, price="x").rename({"city": HOSTILE})
    new.with_columns(truth=pl.when(pl.col("price") == "x").then(pl.lit("fraud")).otherwise(pl.lit("fine"))).write_csv(
        "new.csv"
    )
    cli("fit", "normal.csv", "-o", "guard")
    assert "--normal-label" in cli("report", "guard", "new.csv", "-o", "page.html", "--labels", "truth", code=1).err
    cli(
        "report", "guard", "new.csv", "-o", "page.html", "--labels", "truth", "--normal-label", "FINE", "--time-ordered"
    )
    page = show()
    first = page.locator("article").first.inner_text()
    assert first.startswith("row 7") and f"{HOSTILE} = {HOSTILE}" in first
    assert page.locator("img").count() == 0
    assert "of 200" in page.inner_text("#summary") and "No drift" in page.inner_text("#drift")
    assert page.get_by_text("ROC: area 1.000").is_visible() and page.locator("#layers tr").count() == 2


def test_images_have_heat_maps(show, tmp_path, method):
    monitor, images = (rangead.fit(cnn(), torch.randn(200, 3, 8, 8), method=method), torch.randn(30, 3, 8, 8))
    images[11, 0, 0, 0] = torch.nan
    rangead.write_report(tmp_path / "page.html", monitor, images)
    page = show()
    assert page.locator("article h3").first.inner_text() == "input 11"
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [8] * 48


def test_a_series_shows_each_incident_on_its_sensors_with_the_expected_band(show, tmp_path):
    detector = rangead.SeriesDetector("time").fit(sensors())
    rangead.write_report(tmp_path / "page.html", detector, changed(sensors(900, seed=1), 600, flow=90.0))
    page = show()
    assert page.locator("figure.wide").count() == 3 and page.locator("rect.span").count() >= 3
    assert "2024-01-01 00:10" in page.locator("article").inner_text()
    assert page.locator("article figure:has(polygon.band) h3").all_inner_texts() == ["flow"]


def test_a_machines_name_stays_text(show, tmp_path):
    log = stores(9).with_columns(pl.col("store").replace("S50", HOSTILE))
    detector = rangead.SeriesDetector("time", by="store").fit(log)
    rangead.write_report(tmp_path / "page.html", detector, changed(log, 300, fridge=9.0)[:-100])
    page = show()
    assert page.locator("article h3").first.inner_text().startswith(HOSTILE) and not page.locator("img").count()


def test_tokens_are_coloured(show, tmp_path):
    monitor, ids = (rangead.fit_tokens(hugging_face("gpt2"), texts(300)), torch.tensor([[3, 4, 5, 44, 6]]))
    rangead.write_report(tmp_path / "page.html", monitor, ids, tokenizer=SimpleNamespace(decode="<{}>".format))
    tokens = show().locator(".token")
    assert tokens.all_inner_texts() == ["<3>", "<4>", "<5>", "<44>", "<6>"]
    assert "0.75" in tokens.nth(3).get_attribute("style")
