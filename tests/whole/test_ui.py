"""`labq ui` in headless Chromium, on real runs."""

import venv

import pytest
from PIL import Image

from tests.browser import Tab, chromium
from tests.nvml.machine import Machine
from tests.ui import Ui, key

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

JOB = """
    import os, shutil, sys, time
    source, out, method, seed = sys.argv[1:]
    print("from", os.environ.get("TERMINAL"), "<b>bold</b>")
    shutil.copy("sample.png", out)
    for epoch in range(1, 4):
        while epoch == 3 and os.path.exists(f"{source}/hold"):
            time.sleep(0.05)
        print(f"epoch {epoch} acc: {epoch * 10 + int(seed) + len(method)}", flush=True)
    if method + seed == "erm2" and not os.environ.get("TERMINAL"):
        raise ValueError("bad luck")
"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as driver:
        yield Tab(driver)


def submit(lab, *flags, **keys):
    lab.write("job.py", JOB)
    Image.new("RGB", (7, 5)).save(lab.dir / "sample.png")
    metrics = {"acc": {"text": "acc: {}", "step": "epoch {}"}}
    own = {"command": "python job.py {source} {out} {method} {seed}", "metrics": metrics, "maximize": "acc"}
    return lab.submit(lab.config(**own | {"grid": {"method": ["erm", "ours"]}, "seeds": [1, 2]} | keys), *flags)


def test_a_researcher_follows_a_run_from_its_first_values_to_the_papers_table(local, tab):
    ui, hold = Ui(local, TERMINAL="the page's"), local.write("hold", "")
    tab.open(f"http://127.0.0.1:{ui.port}/")
    tab.find(".notice", "Open the whole address")
    tab.open(ui.url)
    tab.find(".notice", "No runs yet")
    assert "token" not in tab.driver.current_url
    local.env["LABQ_SLOTS"] = "3"  # for every job but the second seed of "ours"
    run = submit(local, "--note", "a first try")
    tab.click("#runs li", "a first try")
    means = [[14.5, 24.5], [15, 25]]
    tab.wait(lambda: [line["y"] for line in tab.charts().get("acc", {"lines": []})["lines"]] == means, "the means")

    tab.click(".actions button", "Pause")
    tab.find(".badge", "paused by tester")
    tab.click("#points button.opener")
    tab.click("#points a", "seed 2")
    assert "<b>bold</b>" in tab.find("#log", "epoch 2").text and tab.find("#job pre", "job.py")
    hold.unlink()
    tab.find("#log", "epoch 3")
    assert tab.find("#job", "ValueError: bad luck") and tab.find("#files img").get_property("naturalWidth") == 7
    tab.click("#job header button", "\u00d7")
    tab.click(".actions button", "Resume")
    tab.find(".title .badge", "failed")
    assert tab.texts("#points tr.inner a") == ["seed 1", "seed 2"]  # the point stayed open, though its rank changed

    tab.click("#counts a", "1 failed")
    assert tab.find("#failed tbody", "bad luck") and [tab.column(n, "failed") for n in (2, 3)] == [["erm"], ["2"]]
    tab.click(".actions button", "Resume")
    tab.find("dialog", "1 job that did not succeed")
    tab.click("dialog button", "Resume")
    tab.find(".title .badge", "succeeded")
    assert "from the page's" in local.labq("logs", run, "erm_seed-2").stdout

    tab.click(".tabs a", "Paper")
    assert tab.find(".sheet", "35.50") and "\\begin{tabular}" in tab.texts("#latex")[0]
    tab.driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(local.root)})
    tab.click("button", "Download PDF")
    tab.wait((local.root / "figure.pdf").exists, "the figure")
    assert (local.root / "figure.pdf").read_bytes().startswith(b"%PDF")

    hold.touch()
    tab.open(f"{ui.url}&run={key(run)}&job=job/method-ours_seed-1")
    tab.click("#job button", "Rerun job")
    tab.click("dialog button", "Rerun job")
    tab.click("#job button", "Cancel job")
    tab.click("dialog button", "Go back")
    tab.find("#job .badge", "running")
    tab.click("#job button", "Cancel job")
    tab.click("dialog button", "Cancel job")
    assert [row["state"] for row in local.finished(run)].count("cancelled") == 1

    hold.unlink()
    local.finished(submit(local, grid={"method": ["theirs"]}))
    local.labq("down")
    tab.click(".bar a", "Runs")
    for name in ("00000", "00001"):
        tab.click(f"#runs input[aria-label*='{name}']")
    tab.click("button", "Compare 2")
    tab.wait(lambda: sorted(tab.column(4)) == ["erm", "ours", "theirs"], "both runs' points")
    tab.wait(lambda: len(tab.charts().get("acc", {"lines": []})["lines"]) == 3, "both runs' curves")
    assert not local.running("redis-server")
    assert [each for each in tab.driver.get_log("browser") if each["source"] != "network"] == []
    ui.process.terminate()
    assert tab.find(".trouble", "does not answer") and tab.column(4)


def test_the_cards_of_two_hosts_show_their_holders_and_what_waits(local, ssh_hosts, tab):
    machines = {name: Machine(local.root / f"{name}.json", cards=cards) for name, cards in (("gpu1", 2), ("gpu2", 1))}
    machines["gpu1"].add_process(1, memory=12 << 30)
    for name, machine in machines.items():
        ssh_hosts.start(name, env=machine.env)
    local.labq("host", "add", *machines, timeout=400)
    local.write("job.py", "import time\nprint('acc: 1\\nacc: 2', flush=True)\ntime.sleep(900)")
    venv.create(local.dir / ".venv", symlinks=True)  # labq's own has a torch without CUDA, which these hosts refuse
    keys = {"command": "python job.py {seed}", "python": ".venv/bin/python", "metrics": {"acc": "acc: {}"}}
    run = local.submit(local.config(**keys, seeds=[1, 2, 3]))
    tab.open(f"{Ui(local).url}&view=machines")
    tab.wait(lambda: len(tab.texts(".gpu .holder a")) == 2, "a job on each host")
    for name in machines:
        assert "tester · 00000-sweep" in tab.find(".worker", name).text
    assert "taken" in tab.find(".gpu", "12.0 / 16 GiB").text and tab.find("#waiting", "1 waiting")
    with tab.phone():
        tab.click(".gpu .holder a")
        tab.find("#log", "acc: 2")
    tab.click("#job header button", "\u00d7")
    tab.click("button", "Cancel run")
    tab.find("dialog", "This stops 2 running jobs")
    tab.click("dialog button", "Cancel run")
    assert [row["state"] for row in local.finished(run, 180)] == ["cancelled"] * 3
