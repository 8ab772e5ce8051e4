import os
import re
import shutil

import numpy as np
import pytest
import yaml
from manual import ROOT
from playwright.sync_api import expect, sync_playwright
from service.conftest import Server
from service.proxy import proxy_to

MARKUP = "<img src=x onerror='window.hacked = 1'>"
FAULTS = ROOT / "experiments/incidents/faults.py"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if "CI" in os.environ else pytest.skip)("There is no chromium on PATH.")
    expect.set_options(timeout=240_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The browser reaches it only through a proxy, under a path."""
    made = Server(tmp_path_factory.mktemp("page"))
    try:
        (made.folder / "bad.yaml").write_text(f"workload: {FAULTS}:nan_pixel\nworkers: 1\n")
        made.start("--workload", "bad=bad.yaml")
        with proxy_to(int(made.port)) as (made.outside, strays):
            yield made
        assert not strays
    finally:
        made.close()


@pytest.fixture(scope="module")
def finished(server):
    """A sweep that is done. The first test makes it through the form, if it is run."""

    def get():
        sweeps = server.http.get("/api/sweeps", params={"state": "done"}).json()["sweeps"]
        own = (sweep["id"] for sweep in sweeps if sweep["workload"] == "tiny")
        return server.reaches(next(own, None) or server.submit(), "done")["id"]

    return get


@pytest.fixture
def page(browser, server):
    """Afterwards: it ran none of a user's text, met no error and loaded nothing from outside."""
    page, errors, requests = browser.new_page(has_touch=True), [], []
    page.set_default_timeout(240_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert page.evaluate("window.hacked") is None
    assert page.locator("img, i, main script").count() == 0
    page.close()
    server.allow()
    assert not errors
    assert all(url.startswith(server.outside) and server.token not in url for url in requests)


def visit(page, server, place=""):
    page.goto(f"{server.outside}/#/{place}")
    sign_in(page, server.token)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def words_of(locator):
    return " ".join(locator.all_text_contents()).split()


def test_from_signing_in_to_the_recommended_config(page, server, browser):
    server.allow(14)
    page.goto(f"{server.outside}/")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the service's token")
    sign_in(page, server.token)
    page.get_by_label("Workload").select_option("tiny")
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_label("Warmups to try").fill("0,2,4")
    expect(page.get_by_role("status").last).to_contain_text("Estimated cost: about")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    id = page.url.rpartition("/")[2]
    assert server.get(id)["set"] == {"space.warmup_steps": [0, 2, 4]}

    marks = page.locator("#plot-map .trial")
    expect(marks.first).to_be_attached()
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_text(re.compile(r"Searching: \d+ trials?, \d+ failed"))).to_be_visible()
    page.get_by_text("Every trial").click()
    early = marks.count()
    server.allow()
    expect(marks.nth(early)).to_be_attached()
    expect(page.get_by_role("heading", name="Recommended")).to_be_visible()
    expect(page.get_by_role("link", name="Trial 0", exact=True)).to_be_visible()  # it stayed open
    expect(page.locator("#plot-map figcaption")).to_contain_text("note=<i>plain</i>")

    saved = {}
    for name in ("recommended.yaml", "report.html"):
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Download {name}").click()
        assert download.value.suggested_filename == name
        saved[name] = download.value.path().read_text()
    assert yaml.safe_load(saved["recommended.yaml"]) == server.get(f"{id}/report")["recommended"]
    file = browser.new_page()
    file.set_content(saved["report.html"])
    parts = "h1, h2, .answer:not([hidden]), figure, .legend, table"
    assert words_of(file.locator(parts)) == words_of(page.locator(parts))
    for each in (page, file):
        each.set_viewport_size({"width": 340, "height": 700})
        assert fits(each)
    file.close()
    page.get_by_role("link", name="stabsearch").click()
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    assert fits(page)


def test_a_trial_has_an_address(page, server, finished):
    visit(page, server, f"sweeps/{(id := finished())}")
    failed = page.locator("#plot-map .trial:has(.nonfinite, .broke)").last
    number = failed.get_attribute("href").rpartition("/")[2]
    trial, dialog = server.get(f"{id}/trials/{number}"), page.get_by_role("dialog")
    failed.focus()
    for key in ("ArrowLeft", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(dialog).to_contain_text(f"Outcome: {trial['outcome']}")
    assert page.url.endswith(f"{id}/trials/{number}") and trial["detail"] in dialog.text_content()
    expect(dialog.locator("figcaption")).to_have_text(["loss", "gradient norm"])
    page.keyboard.press("Escape")
    expect(failed).to_be_focused()
    page.wait_for_url(f"**/{id}")
    page.go_forward()
    page.reload()
    expect(dialog).to_contain_text(f"Seed {trial['seed']}")
    page.go_back()
    expect(dialog).to_have_count(0)
    expect(page.get_by_role("heading", name="Recommended")).to_be_visible()
    page.goto(f"{server.outside}/#/sweeps/{id}/trials/9999")
    expect(dialog).to_contain_text("no finished trial 9999")


def test_a_finger_on_crowded_marks_is_asked_which_it_meant(page, server, finished):
    page.set_viewport_size({"width": 340, "height": 700})
    visit(page, server, f"sweeps/{(id := finished())}")
    trials = server.get(f"{id}/trials")["trials"]
    number = next(trial["number"] for trial in trials if trial["kind"] == "confirm")
    (mark := page.locator(f'#plot-map [href$="/{number}"] circle')).scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.get_by_role("dialog", name="Which trial?").get_by_text(f"Trial {number}:").tap()
    expect(page.get_by_role("dialog", name=f"Trial {number}")).to_contain_text("a confirm trial")


def test_the_form_shows_every_error_and_keeps_what_was_typed(page, server):
    visit(page, server)
    page.get_by_label("Workload").select_option("tiny")
    page.get_by_label("Kind").select_option("check")
    typed = {"Steps of the job": "100.000", "Precision": "fp8", "Batch size": "1e6"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Start").click()
    errors = page.locator(".fields .error:not(:empty)")
    expect(errors).to_contain_text(
        ["A check needs this", "needs this", "not a precision", "limit of", "ambiguous"]
    )
    expect(page.get_by_label("Learning rate", exact=True)).to_be_focused()
    assert "--" not in page.locator("form").text_content()
    page.get_by_label("Workload").select_option("broken")
    page.reload()
    for label, text in typed.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(text)

    page.get_by_label("Kind").select_option("run")
    page.get_by_label("Steps of the job").fill("20000")
    page.get_by_label("Share of the job").fill("100")
    expect(errors).to_contain_text(["limit of 1,000,000"])
    page.get_by_label("Share of the job").fill("10%")
    expect(page.get_by_role("status").last).to_contain_text("at most 10% of a job of 20,000")
    page.route("**/api/**", lambda route: route.abort())
    page.get_by_role("button", name="Start").click()
    expect(page.locator("form [role=alert]")).to_contain_text("The service does not answer")


def test_an_extension_says_what_it_adds_and_never_hides_the_answer(page, server, finished):
    visit(page, server, f"sweeps/{(id := finished())}")
    answer = server.get(f"{id}/report")["recommended"]
    page.get_by_text("Extend this sweep").click()
    page.get_by_label("Trials in the search").fill("10")
    expect(page.locator(".extend")).to_contain_text("has already run 16 trials")
    page.get_by_label("Trials in the search").fill("30")
    expect(page.locator(".extend")).to_contain_text("It adds up to 14 trials")
    server.allow(6)  # the scan and one to three stored trials are run again first
    page.get_by_role("button", name="Extend").click()
    expect(page.get_by_text(re.compile("[2-4] more have run since"))).to_be_visible()
    expect(page.locator("#plot-map figure .mark.recommended")).to_have_count(1)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_label("Trials in the search")).to_be_focused()
    expect(page.get_by_role("heading", name="Recommended")).to_be_visible()
    server.until(lambda: not server.driver(id))
    assert server.get(f"{id}/report")["recommended"] == answer
    assert (server.get(id)["state"], server.get(id)["earlier_answer"]) == (
        "cancelled",
        "recommended",
    )

    server.allow()
    assert "adds up to 12 trials" in server.post(f"{id}/extend").json()["adds"]  # from elsewhere
    expect(page.get_by_text("Extend this sweep")).to_be_visible()
    expect(page.get_by_text("before the extension")).to_have_count(0)
    assert server.get(f"{id}/report")["cost"]["search_trials"] == 30


def test_a_bad_batch_is_downloaded_and_two_sweeps_are_compared(page, server, finished):
    script = server.popen("submit", "bad", "--wait", "--url", server.outside)
    printed, progress = script.communicate(timeout=240)
    assert script.returncode == 1 and "Cause: bad sample" in printed
    visit(page, server, progress.split()[1].partition("#/")[2])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download bad-batch-scan.npz").click()
    assert any(np.isnan(array).any() for array in np.load(download.value.path()).values())

    id, other = finished(), server.submit({"seed": 1, "confirm": False, "budget.trials": 8})
    server.reaches(other, "done")
    page.goto(f"{server.outside}/#/sweeps/{other}")
    page.get_by_text("Compare with another sweep").click()
    page.get_by_label("The old sweep").select_option(id)
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("heading", name="No limit fell")).to_be_visible()
    expect(page.locator("figure .mark.new").first).to_be_attached()


def test_a_failed_sweep_shows_its_error_and_log_as_text(page, server):
    script = server.popen("submit", "broken", "--wait", "--url", server.outside)
    page.goto(script.stderr.readline().split()[-1])
    sign_in(page, server.token)
    expect(page.locator(".answer.bad")).to_contain_text(f"{MARKUP} is missing")
    page.get_by_text("Log", exact=True).click()
    expect(page.locator("pre")).to_contain_text("<script>window.hacked = 1</script>")
    assert f"{MARKUP} is missing" in script.communicate(timeout=120)[1]
    assert script.returncode == 2
