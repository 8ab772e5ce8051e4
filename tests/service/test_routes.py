import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

TINY = {"workload": "tiny"}


@pytest.fixture
def api(held_server):
    yield held_server
    for sweep in listed(held_server, state="queued"):
        held_server.post(f"{sweep['id']}/cancel")


def listed(api, **params):
    return api.http.get("/api/sweeps", params={"limit": 200, **params}).json()["sweeps"]


def assert_refused(api, response, status, words):
    assert (response.status_code, words in response.json()["detail"]) == (status, True), (
        response.text
    )
    assert not listed(api, state="queued")


@pytest.mark.parametrize("given", [None, "Bearer wrong", "Bearer", "Basic {}", b"Bearer \xe9"])
def test_every_route_needs_the_token(api, given):
    given = given.format(api.token) if isinstance(given, str) else given
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
    assert len(routes) > 10
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/api/page/sweeps/{id}")]:
            response = stranger.request(
                method,
                path.format(id=api.held, number=0, old=api.held, name="report.json"),
                headers={"Authorization": given} if given else {},
                json=TINY,
            )
            assert_refused(api, response, 401, "token")


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://localhost:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_another_origin_is_refused_even_with_the_token(api, headers):
    for method in ("POST", "OPTIONS"):
        response = api.http.request(method, "/api/sweeps", json=TINY, headers=headers)
        assert_refused(api, response, 403, "another origin")
        assert "access-control-allow-origin" not in response.headers
    assert api.http.get("/api/sweeps", headers={"Origin": api.url}).is_success


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"workload": "tiny.py:build"}, "no workload"),
        ({**TINY, "set": {"workload": "tiny.py:broken"}}, "may not set 'workload'"),
        ({**TINY, "set": {"command": ["true"]}}, "may not set 'command'"),
        ({**TINY, "set": {"out": "elsewhere"}}, "may not set 'out'"),
        ({**TINY, "out": "elsewhere"}, "out: Extra inputs"),
        ({**TINY, "set": {"ray": {"address": "local"}}}, "may not set 'ray.address'"),
        ({**TINY, "set": {"executor": "ray"}}, "may not set 'executor'"),
        ({**TINY, "set": {"device": "cuda:0"}}, "may not set 'device'"),
        ({**TINY, "set": {"space.params.depth": [1]}}, "--open"),
        ({**TINY, "set": {"space.params.note": "data/other"}}, "may take only"),
        ({**TINY, "set": {"budget.steps": 10**6 + 1}}, "limit of 1,000,000"),
        ({**TINY, "set": {"space.params.width": list(range(1, 1002))}}, "limit of 2,000"),
        ({**TINY, "set": {"\ud800": 1}}, "may not set"),
        ({**TINY, "name": "\ud800"}, "name"),
        ([], "JSON object"),
    ],
)
def test_a_request_is_refused(api, body, words):
    headers = {"Content-Type": "application/json"}
    response = api.http.post("/api/sweeps", content=json.dumps(body), headers=headers)
    assert_refused(api, response, 422, words)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(api, chunked):
    body = b" " * 65_536 + json.dumps(TINY).encode()
    response = api.http.post("/api/sweeps", content=iter([body]) if chunked else body)
    assert_refused(api, response, 413, "65,536 bytes")


def test_a_full_queue_refuses_until_there_is_room(api):
    def send(key):
        return api.http.post("/api/sweeps", json=TINY, headers={"Idempotency-Key": f"full-{key}"})

    ids = [send(key).json()["id"] for key in range(30)]
    assert (send(30).status_code, "limit is 30" in send(30).text) == (429, True)
    assert send(0).json()["id"] == ids[0]
    assert api.post(f"{ids[0]}/cancel").json()["state"] == "cancelled"
    assert [api.get(id)["position"] for id in ids] == [None, *range(1, 30)]
    assert send(30).is_success
    assert api.post(f"{ids[0]}/extend").status_code == 429


def test_an_idempotency_key_makes_one_sweep(api):
    def send(body):
        return api.http.post("/api/sweeps", json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(8) as pool:
        ids = {response.json()["id"] for response in pool.map(send, [TINY] * 8)}
    assert len(ids) == 1
    assert send({**TINY, "set": {"seed": 1}}).status_code == 409
    assert {sweep["id"] for sweep in listed(api, state="queued")} == ids


def test_paging_is_not_shifted_by_new_sweeps(api):
    ids, seen, params = [api.submit() for _ in range(5)], [], {"limit": 2, "state": "queued"}
    while params.get("cursor", True):
        page = api.http.get("/api/sweeps", params=params).json()
        seen += [sweep["id"] for sweep in page["sweeps"]]
        params["cursor"] = page["next"]
        api.submit()
    assert seen == ids[::-1]


def test_events_follow_a_sweep_until_it_ends(api):
    id, states = api.submit(), []
    with api.http.stream("GET", f"/api/sweeps/{id}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        for line in stream.iter_lines():
            if line.startswith("data:"):
                states.append(json.loads(line[5:])["state"])
                api.post(f"{id}/cancel")
    assert states == ["queued", "cancelled"]


def test_extending_is_as_strict_as_submitting(api):
    id = api.submit({"seed": 2, "budget.trials": 5})
    assert api.post(f"{id}/extend").status_code == 409
    api.post(f"{id}/cancel")
    for changes, words in [
        ({"workload": "tiny.py:broken"}, "may not set"),
        ({"trial_steps": 30}, "may not set"),
        ({"budget.steps": 10**9}, "limit"),
    ]:
        assert_refused(api, api.post(f"{id}/extend", {"set": changes}), 422, words)
    sweep = api.post(f"{id}/extend", {"set": {"budget": {"trials": 9}}}).json()
    assert (sweep["state"], sweep["exit_code"]) == ("queued", None)
    assert sweep["set"] == {"seed": 2, "budget.trials": 9}


def test_what_is_not_there_yet(api):
    id = api.submit()
    assert api.get(f"{id}/trials") == {"trials": []}
    codes = {f"{id}/report": 409, f"{id}/trials/0": 404, "nothing": 404, "nothing/events": 404}
    assert {path: api.http.get(f"/api/sweeps/{path}").status_code for path in codes} == codes


def test_the_current_files_do_not_pass_for_earlier_ones(api):
    api.post(f"{(id := api.submit())}/cancel")
    (folder := api.folder / "data/sweeps" / id).mkdir(parents=True)
    (folder / "trials.csv").write_text("number")
    address = f"/api/sweeps/{id}/files/trials.csv"
    assert api.http.get(address).text == "number"
    assert_refused(api, api.http.get(address, params={"earlier": True}), 404, "no earlier answer")


def test_lists_workloads_and_limits(api):
    catalogue = api.http.get("/api/workloads").json()
    assert [workload["name"] for workload in catalogue["workloads"]] == ["idle", "tiny", "broken"]
    settings = catalogue["workloads"][1]["settings"]
    assert (settings["space.warmup_steps"], settings["budget.trials"]) == ([0, 4], 16)
    assert catalogue["limits"]["queue"] == 30


def test_the_schema_promises_every_field_of_the_progress(api):
    progress = api.http.get("/openapi.json").json()["components"]["schemas"]["Progress"]
    assert progress["required"] == list(progress["properties"])


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(api, tmp_path):
    # Real names and ids let its requests get past the look-ups. The events of an ended sweep end.
    id = api.submit()
    api.post(f"{id}/cancel")
    schema = api.http.get("/openapi.json").json()
    models = schema["components"]["schemas"]
    models["Submission"]["properties"]["workload"]["enum"] = ["tiny"]
    keys = list(api.http.get("/api/workloads").json()["workloads"][1]["settings"])
    for name in ("Submission", "Extension"):
        models[name]["properties"]["set"]["properties"] = {key: {} for key in keys[::4]}
    ended = api.submit()
    api.post(f"{ended}/cancel")
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            for parameter in operation.get("parameters", []):
                if parameter["name"] == "id":
                    parameter["schema"]["enum"] = [ended if path.endswith("events") else id]
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    # With the id of a waiting sweep from an earlier answer, it would follow its events for ever.
    config = "[phases.fuzzing.extra-data-sources]\nresponses = false\n"
    (tmp_path / "schemathesis.toml").write_text(config)
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    result = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", api.url),
            *("--header", f"Authorization: Bearer {api.token}", "--checks", checks),
            *("--phases", "examples,fuzzing", "--max-examples", "20", "--seed", "0"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed" in result.stdout
    assert "Traceback" not in (api.folder / "server.txt").read_text()
