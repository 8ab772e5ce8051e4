import re
from contextlib import closing

import numpy as np
import pytest
import yaml
from manual import ROOT
from playwright.sync_api import expect, sync_playwright
from service.browsers import download, launch
from service.conftest import CONFIG, Server
from service.proxy import proxy_to

MARKUP = "<img src=x onerror='window.hacked = 1'>"
FAULTS = ROOT / "experiments/incidents/faults.py"
# It has no torch to import. A file of one value is no input, so only a replay shows its edit.
DESCENT = """
import sys
weight, slope = 1.0, float(open("slope").read())
for step in range(20):
    print("loss", 1 + weight * weight, flush=True)
    weight -= float(sys.argv[1]) * slope * weight
"""
QUICK = """
command: [python, -S, descent.py, "{lr}"]
space: {lr: [0.1, 0.2]}
trial_steps: 20
budget: {trials: 2}
confirm: false
workers: 1
"""
# For a test whose time goes on its sweeps, and whose controls other tests use too.
in_chromium_alone = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request, downloads):
    expect.set_options(timeout=240_000)
    with (
        sync_playwright() as playwright,
        closing(launch(playwright, request.param, downloads)) as own,
    ):
        yield own


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    """The browser reaches it only through a proxy, under a path."""
    made = Server(tmp_path_factory.mktemp("page"))
    try:
        configs = {
            "bad": f"workload: {FAULTS}:nan_pixel\nworkers: 1\n",
            "quick": QUICK,
            "twin": CONFIG,
        }
        for name, text in configs.items():
            (made.folder / f"{name}.yaml").write_text(text)
        (made.folder / "descent.py").write_text(DESCENT)
        (made.folder / "slope").write_text("1")
        made.start(*(f"--workload={name}={name}.yaml" for name in [*configs, "idle"]))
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
    for sweep in server.http.get("/api/sweeps", params={"limit": 200}).json()["sweeps"]:
        if sweep["state"] in ("queued", "running"):
            server.post(f"{sweep['id']}/cancel")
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


def test_from_signing_in_to_the_recommended_config(page, server, browser, downloads):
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
    page.set_viewport_size({"width": 340, "height": 700})
    table = page.locator("#table-trials")
    table.evaluate("table => table.scrollTo(120, 0)")
    early = marks.count()
    server.allow()
    expect(marks.nth(early)).to_be_attached()
    expect(page.get_by_role("heading", name="Launch with")).to_be_visible()
    expect(page.get_by_role("link", name="Trial 0", exact=True)).to_be_visible()  # it stayed open
    assert table.evaluate("table => table.scrollLeft") == 120
    expect(page.locator("#plot-map figcaption")).to_contain_text("note=<i>plain</i>")

    names = ("recommended.yaml", "report.html")
    saved = {name: download(page, name, downloads).read_text() for name in names}
    assert yaml.safe_load(saved["recommended.yaml"]) == server.get(f"{id}/report")["recommended"]
    file = browser.new_page()
    file.set_content(saved["report.html"])
    parts = "h1, h2, .subject, figure, .legend, table"
    assert words_of(file.locator(parts)) == words_of(page.locator(parts))
    for each in (page, file):
        each.set_viewport_size({"width": 340, "height": 700})
        assert fits(each)
    file.close()
    page.get_by_role("link", name="stabsearch").click()
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    assert fits(page)


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 760)])
def test_the_first_screen_has_the_whole_answer_and_four_rates_at_most(
    page, server, finished, width, height
):
    page.set_viewport_size({"width": width, "height": height})
    visit(page, server, f"sweeps/{finished()}")
    for name in ("Launch with", "Stay under", "Not tested", "Next"):
        expect(page.get_by_role("heading", name=name)).to_be_visible()
        assert page.get_by_role("heading", name=name).bounding_box()["y"] < height
    in_view = page.locator("p, li, text").evaluate_all(
        "all => all.filter(each => each.getBoundingClientRect().top < innerHeight)"
        ".map(each => each.textContent).join(' ')"
    )
    assert 2 <= len(set(re.findall(r"(?:lr|at) (\d[\d.]*(?:e-\d+)?)\b(?! learning)", in_view))) <= 4


@pytest.mark.slow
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
    expect(page.get_by_role("heading", name="Launch with")).to_be_visible()
    page.goto(f"{server.outside}/#/sweeps/{id}/trials/9999")
    expect(dialog).to_contain_text("no finished trial 9999")


@pytest.mark.slow
@in_chromium_alone  # Playwright cannot tap in Firefox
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


@pytest.mark.slow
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
    expect(page.locator("#offline")).to_be_visible()
    page.unroute("**/api/**")
    expect(page.locator("form [role=alert]")).to_contain_text("The service is back")
    expect(page.locator("#offline")).to_be_hidden()


def test_an_error_on_an_empty_field_shows_at_once_unless_it_only_awaits_a_value(page, server):
    visit(page, server)
    page.get_by_label("Workload").select_option("tiny")
    page.get_by_label("Kind").select_option("check")
    page.get_by_label("Warmup", exact=True).fill("50")
    errors = page.locator(".fields .error:not(:empty)")
    expect(errors).to_contain_text(["is longer than the job"])
    expect(errors).to_have_count(1)
    expect(page.get_by_label("Steps of the job")).to_have_attribute("aria-invalid", "true")


@pytest.mark.slow
def test_a_rescue_is_started_from_the_form_where_the_workload_allows_one(page, server):
    visit(page, server)
    page.get_by_label("Workload").select_option("tiny")
    page.get_by_label("Kind").select_option("rescue")
    page.get_by_label("Workload").select_option("quick")
    expect(page.get_by_label("Kind")).to_have_value("run")
    page.get_by_label("Workload").select_option("tiny")
    page.get_by_label("Kind").select_option("rescue")
    for label, text in {"It broke within": "30", "Learning rate": "2", "Warmup": "0"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_text("within 30 steps")).to_be_visible()
    sweep = server.get(page.url.rpartition("/")[2])
    assert (sweep["kind"], sweep["within"]) == ("rescue", 30)
    assert sweep["set"] == {"baseline.lr": 2, "baseline.warmup_steps": 0}


@pytest.mark.slow
def test_what_is_running_heads_the_list_and_each_page_has_an_address(page, server):
    running, oldest, *_ = [server.submit(workload="idle") for _ in range(27)]
    server.reaches(running, "running")
    visit(page, server)
    links = page.locator("table.sweeps a")
    expect(links.first).to_contain_text(running)
    expect(links).to_have_count(26)
    page.get_by_role("button", name="Older").click()
    expect(links.nth(1)).to_contain_text(oldest)
    page.reload()
    expect(links.nth(1)).to_contain_text(oldest)
    expect(page.get_by_role("link", name=running)).to_have_count(1)
    page.get_by_role("button", name="Newer").click()
    expect(page.get_by_role("button", name="Older")).to_be_visible()
    expect(page.get_by_role("link", name=oldest)).to_have_count(0)


@pytest.mark.slow
def test_a_time_limit_is_raised_and_a_second_enter_presses_nothing(page, server):
    id = server.submit({"budget.time": "1s"}, workload="idle")
    visit(page, server, f"sweeps/{id}")
    page.get_by_text("Extend this sweep", exact=True).click()
    expect(page.locator(".extend")).to_contain_text("all of its time limit")
    page.get_by_label("Steps in the search").fill("900")
    page.get_by_label("Time limit").fill("1h")
    page.keyboard.press("Enter")
    cancel = page.get_by_role("button", name="Cancel")
    carry_on = page.get_by_role("button", name="Carry on")
    expect(cancel).to_be_visible()
    assert server.get(id)["set"] == {"budget.steps": 900, "budget.time": "1h"}

    for pressed, heir in [(cancel, carry_on), (carry_on, cancel)]:
        pressed.press("Enter")
        expect(heir).to_be_visible()
        expect(page.locator("button:focus, input:focus")).to_have_count(0)
        page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(cancel).to_be_focused()
    assert server.get(id)["state"] in ("queued", "running")


@pytest.mark.slow
@in_chromium_alone
def test_a_sweep_whose_workload_was_edited_keeps_its_answer_and_state(page, server):
    id = server.submit(workload="quick")
    before = server.reaches(id, "done")
    report = server.get(f"{id}/report")
    visit(page, server, f"sweeps/{id}")
    page.get_by_text("Extend this sweep", exact=True).click()
    page.get_by_label("Trials in the search").fill("4")

    (server.folder / "descent.py").write_text(DESCENT.replace("1 + weight", "2 + weight"))
    page.get_by_role("button", name="Extend").click()
    expect(page.locator(".extend [role=alert]")).to_contain_text("Submit a new sweep")
    assert server.get(id) == before

    (server.folder / "descent.py").write_text(DESCENT)
    (server.folder / "slope").write_text("3")
    page.get_by_role("button", name="Extend").click()
    expect(page.get_by_role("heading", name="It was not extended")).to_be_visible()
    after = server.get(id)
    why = after["extension_refused"]
    assert "other losses" in why and why.endswith("Submit a new sweep.") and "--" not in why
    assert after == before | {"extension_refused": why}
    assert server.get(f"{id}/report") == report


@pytest.mark.slow
@in_chromium_alone
def test_an_extension_says_what_it_adds_and_never_hides_the_answer(page, server, finished):
    visit(page, server, f"sweeps/{(id := finished())}")
    answer = server.get(f"{id}/report")["recommended"]
    page.get_by_text("Extend this sweep", exact=True).click()
    page.get_by_label("Trials in the search").fill("10")
    expect(page.locator(".extend")).to_contain_text("has already run 16 trials")
    page.get_by_label("Trials in the search").fill("30")
    expect(page.locator(".extend")).to_contain_text("It adds up to 14 trials")
    server.allow(6)  # the scan and one to three stored trials are run again first
    page.get_by_role("button", name="Extend").click()
    expect(page.get_by_text(re.compile("[2-4] more have run since"))).to_be_visible()
    expect(page.locator("#plot-map figure .mark.recommended")).to_have_count(1)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_label("Trials in the search")).to_be_visible()
    expect(page.get_by_role("heading", name="Launch with")).to_be_visible()
    server.until(lambda: not server.driver(id))
    assert server.get(f"{id}/report")["recommended"] == answer
    assert (server.get(id)["state"], server.get(id)["earlier_answer"]) == (
        "cancelled",
        "recommended",
    )

    server.allow()
    assert "adds up to 12 trials" in server.post(f"{id}/extend").json()["adds"]  # from elsewhere
    expect(page.get_by_text("Extend this sweep", exact=True)).to_be_visible()
    expect(page.get_by_text("before the extension")).to_have_count(0)
    assert server.get(f"{id}/report")["cost"]["search_trials"] == 30


@pytest.mark.slow
@in_chromium_alone
def test_a_bad_batch_is_downloaded_and_two_sweeps_are_compared(page, server, finished, downloads):
    script = server.popen("submit", "bad", "--wait", "--url", server.outside)
    printed, progress = script.communicate(timeout=240)
    assert script.returncode == 1 and "Bad sample" in printed
    visit(page, server, progress.split()[1].partition("#/")[2])
    batch = np.load(download(page, "bad-batch-scan.npz", downloads))
    assert any(np.isnan(array).any() for array in batch.values())

    id = finished()
    other = server.submit({"seed": 1, "confirm": False, "budget.trials": 8}, workload="twin")
    server.reaches(other, "done")
    page.goto(f"{server.outside}/#/sweeps/{other}")
    page.get_by_text("Compare with another sweep").click()
    page.get_by_label("The old sweep").select_option(id)
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("heading", name="No limit fell")).to_be_visible()
    expect(page.locator("figure .mark.new").first).to_be_attached()
    expect(page.get_by_text("different workloads, tiny and twin")).to_be_visible()
    assert "workloads" not in " ".join(server.get(f"{id}/compare/{id}")["warnings"])


@pytest.mark.slow
@in_chromium_alone
def test_a_failed_sweep_shows_its_error_and_log_as_text(page, server):
    script = server.popen("submit", "broken", "--wait", "--url", server.outside)
    page.goto(script.stderr.readline().split()[-1])
    sign_in(page, server.token)
    expect(page.locator(".answer.bad")).to_contain_text(f"{MARKUP} is missing")
    page.get_by_text("Log", exact=True).click()
    expect(page.locator("pre")).to_contain_text("<script>window.hacked = 1</script>")
    assert f"{MARKUP} is missing" in script.communicate(timeout=120)[1]
    assert script.returncode == 2
