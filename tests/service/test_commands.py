import socket

import pytest

from stabsearch.service.client import Client, Unreachable

SERVE = ("serve", "--workload", "tiny=tiny.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (("submit", "tiny"), {"STABSEARCH_TOKEN": ""}, "Set STABSEARCH_TOKEN"),
        (("submit", "tiny"), {"STABSEARCH_TOKEN": "wrong"}, "refused the token"),
        (("submit", "tiny", "--set", "budget.steps=1e9"), {}, "limit of 1,000,000"),
        (("submit", "tiny", "--within", "5"), {}, "Add --rescue"),
        (("submit", "tiny", "--check", "--rescue"), {}, "Give one of them"),
        ((*SERVE, "--data", "data", "--port", "0"), {}, "Another `stabsearch serve`"),
        ((*SERVE, "--data", "other", "--port", "{}"), {}, "Choose another --port"),
    ],
)
def test_bad_input_exits_with_2(held_server, arguments, env, words):
    process = held_server.popen(*(each.format(held_server.port) for each in arguments), env=env)
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, words in errors, "Traceback" in errors) == (2, True, False), errors


def test_submit_prints_the_id_and_a_cancelled_wait_exits_with_130(held_server):
    arguments = ("submit", "tiny", "--key", "job-7", "--name", "nightly", "--set", "seed=3")
    id = held_server.popen(*arguments).communicate(timeout=120)[0].strip()
    sweep = held_server.get(id)
    assert (sweep["name"], sweep["set"]) == ("nightly", {"seed": 3})
    waiting = held_server.popen(*arguments, "--wait")
    assert id in waiting.stderr.readline()
    held_server.post(f"{id}/cancel")
    assert waiting.wait(120) == 130


def test_a_service_that_is_down():
    with socket.socket() as reserved:  # bound, and not listening
        reserved.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{reserved.getsockname()[1]}", "token")
        with pytest.raises(Unreachable, match="stabsearch serve"):
            client.submit({"workload": "tiny"}, None)
