"""report.html in headless Chromium. tests/whole/test_ui.py has the same page, live."""

import math

import pytest
from selenium.webdriver import ActionChains, Keys

from labq.model.outcome import Outcome
from labq.model.states import State
from tests.browser import Tab, chromium
from tests.results.page.pages import hostile, log, recording, search, view_of, write
from tests.results.page.test_frames import frame
from tests.results.sweeps import Sweep

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def tab():
    with chromium() as driver:
        yield Tab(driver)


def test_the_table_sorts_by_number_with_nan_last_either_way(tab, tmp_path):
    sweep = Sweep(maximize="acc")
    for lr, acc in ((0.5, 9), (1e-5, math.nan), (10, -1), (2, 100), ("auto", math.inf)):
        sweep.add({"lr": lr}, [acc])
    tab.open(write(view_of(tmp_path, sweep)).as_uri())
    tab.click("th button", "lr")
    assert tab.column(3) == ["1e-05", "0.5", "2", "10", "auto"]
    tab.click("th button", "acc")
    assert tab.column(4) == ["-1", "9", "100", "inf", "NaN"]
    tab.click("th button", "acc")
    assert tab.column(4) == ["inf", "100", "9", "-1", "NaN"]


def test_a_parameter_that_is_named_like_a_column_of_labqs_sorts_and_filters_by_its_own_values(tab, tmp_path):
    sweep = Sweep(maximize="acc")
    for rank, acc in ((16, 3), (4, 2), (8, 1)):
        sweep.add({"rank": rank}, [acc])
    tab.open(write(view_of(tmp_path, sweep)).as_uri())
    tab.click("th button", "rank")
    assert tab.column(3) == ["4", "8", "16"]
    tab.click("th button", "#")
    assert tab.column(3) == ["16", "4", "8"]
    ActionChains(tab.driver).send_keys("/rank>4").perform()
    assert tab.column(3) == ["16", "8"]


def test_a_jobs_panel_shows_infinity_as_such_and_other_numbers_in_full(tab, tmp_path):
    sweep = Sweep({"main": ["loss", "acc"]}).add({}, [{"loss": math.inf, "acc": 0.123456789}])
    tab.open(write(view_of(tmp_path, sweep)).as_uri() + "#job=job/job0")
    shown = dict(zip(tab.texts("#job dt"), tab.texts("#job dd"), strict=True))
    assert (shown["loss"], shown["acc"]) == ("inf", "0.123456789")


def test_a_long_table_filters_sorts_by_two_columns_and_opens_by_keyboard(tab, tmp_path):
    sweep = Sweep(maximize="acc")
    for n in range(500):
        sweep.add({"method": "ab"[n % 2], "x": n}, [n, Outcome(State.FAILED, 1, cause=f"why {n}") if n < 30 else n + 2])
    tab.open(write(view_of(tmp_path, sweep)).as_uri())
    assert tab.texts("#row-count") == ["500 points"] and len(tab.column(3)) < 100
    tab.run("document.getElementById('points').scrollTop = 1e6")
    tab.wait(lambda: tab.column(4)[-1] == "0", "the last row")
    ActionChains(tab.driver).send_keys("/acc>=100 x<103").perform()
    assert tab.texts("#row-count") == ["4 of 500 points"]
    tab.click("th button", "method")
    ActionChains(tab.driver).key_down(Keys.SHIFT).click(tab.find("th button", "x")).key_up(Keys.SHIFT).perform()
    tab.driver.refresh()
    assert tab.column(4) == ["100", "102", "99", "101"]
    tab.find("#points").send_keys(Keys.DOWN)
    ActionChains(tab.driver).send_keys(Keys.ENTER, Keys.DOWN, Keys.DOWN, Keys.ENTER).perform()
    assert tab.column(5)[1:3] == ["100.00", "102.00"] and tab.find("#job h2", "job201")
    ActionChains(tab.driver).send_keys(Keys.ESCAPE).perform()
    tab.wait(lambda: not tab.texts("#job"), "the job to close")
    tab.click("#counts a", "30 failed")
    assert tab.find("#failures", "30 failed jobs") and set(tab.column(5, "failed")) == {f"why {n}" for n in range(30)}


def test_a_diverged_point_flattens_no_other_and_curves_zoom_and_show_their_values(tab, tmp_path):
    sweep = Sweep(maximize="acc")
    for n in range(3):
        sweep.add({"path": f"{'a' * 99}{n}{'b' * 99}"}, [9 - n, 9 - n])
    view = view_of(tmp_path, sweep)
    for n, job in enumerate(view.jobs):
        log(view, job.name, [(10 * step, {"loss": 2**step if n > 3 else 1 / (1 + step) + n}) for step in range(40)])
    tab.open(write(view).as_uri())
    assert tab.charts()["loss"]["y"][1] < 5 and tab.find("figure", "1 line off the chart")
    labels = [line["label"] for line in tab.charts()["loss"]["lines"]]
    assert all(f"a{n}b" in label and len(label) < 40 for n, label in enumerate(labels))
    tab.click("button", "Fit outliers")
    tab.click("button", "Log y")
    assert 11 < tab.charts()["loss"]["y"][1] < 13
    tab.click("button", "Seeds")
    assert len(tab.charts()["loss"]["lines"]) == 6
    ActionChains(tab.driver).scroll_to_element(tab.find(".axis-title")).drag_and_drop_by_offset(
        tab.find(".u-over"), 200, 0
    ).perform()
    low, high = tab.charts()["loss"]["x"]
    assert 180 < low < high < 300
    ActionChains(tab.driver).move_to_element(tab.find(".u-over")).perform()
    assert tab.find(".tip", "seed 2").text.startswith("step 2")


def test_the_page_of_a_live_run_reloads_and_keeps_its_order(tab, tmp_path):
    sweep = Sweep(maximize="acc").add({"x": 1}, [5]).add({"x": 2}, [9]).add({"x": 0}, [State.RUNNING])
    view = view_of(tmp_path, sweep)
    tab.open(write(view).as_uri())
    tab.click("th button", "x")
    sweep.add({"x": 3}, [7])
    write(view)
    tab.wait(lambda: tab.column(3) == ["0", "1", "2", "3"], "the page to reload")


@pytest.mark.parametrize("make", [hostile, lambda root: view_of(root, search(20)), lambda r: recording(r, [frame()])])
def test_a_page_loads_nothing_breaks_no_policy_and_fits_a_phone(tab, tmp_path, make):
    tab.open(write(make(tmp_path)).as_uri())
    for name in tab.texts(".tabs a")[::-1]:
        tab.click(".tabs a", name)
        tab.find(".tabs [aria-current=page]", name)
        with tab.phone():
            assert tab.run("return [...document.images].every(image => image.naturalWidth > 0)")
            scores = tab.run("return [...document.querySelectorAll('.score')].map(it => it.getBoundingClientRect())")
            assert all(0 <= box["left"] < box["right"] <= 390 for box in scores)
        assert ("</script>" in tab.texts(".tabs + div")[0]) == (make is hostile)
    assert tab.driver.get_log("browser") == []
    assert tab.run("return performance.getEntriesByType('resource').length") == 0


def test_on_a_phone_the_top_of_a_run_leaves_most_of_the_screen_to_its_table(tab, tmp_path):
    tab.open(write(view_of(tmp_path, search(20))).as_uri())
    with tab.phone():
        assert len(tab.texts(".tile")) == 4
        assert tab.run("return document.querySelector('.tiles').offsetHeight") < 150


def test_the_policy_would_stop_a_script_that_slipped_in(tab, tmp_path):
    path = write(view_of(tmp_path, Sweep().add({}, [1])))
    path.write_text(path.read_text().replace("</body>", "<script>document.title = 'ran'</script></body>"))
    tab.open(path.as_uri())
    assert tab.driver.title != "ran" and "Content Security Policy" in tab.driver.get_log("browser")[0]["message"]


def test_the_page_is_light_or_dark_as_the_reader_prefers(tab, tmp_path):
    tab.open(write(view_of(tmp_path, Sweep().add({}, [1]))).as_uri())
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        tab.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        red = tab.run("return getComputedStyle(document.body).backgroundColor.match(/[0-9]+/)[0]")
        assert (int(red) < 128) == (scheme == "dark")
