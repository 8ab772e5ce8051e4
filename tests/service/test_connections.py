"""The limits on connections, event streams and slow requests."""

import resource
import socket
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest
from service.conftest import Server

pytestmark = pytest.mark.slow

CLIENTS, DESCRIPTORS = 1000, 256


def limit_descriptors(soft):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    limit_descriptors(max(2 * CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    server = Server(tmp_path_factory.mktemp("tight"))
    try:
        words = "--workload", "idle=idle.yaml", "--max-request-seconds", "3"
        server.start(*words, preexec_fn=lambda: limit_descriptors(DESCRIPTORS))
        server.held = server.submit(workload="idle")
        yield server
    finally:
        server.close()
    assert (server.folder / "server.txt").read_text().startswith(server.printed + "Interrupted")


def connect(stack, server, text):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.port)), 120))
    client.sendall(text.encode())
    return client


def status_of(client):
    return int(client.recv(4096).split()[1])


def is_healthy(server):
    return httpx.get(f"{server.url}/health", trust_env=False, timeout=120).status_code == 200


def test_a_thousand_event_streams_leave_it_answering_and_their_places_come_free(tight):
    limits = tight.http.get("/api/workloads").json()["limits"]
    assert (limits["connections"], limits["streams"]) == (128, 64)
    request = f"GET /api/sweeps/{tight.held}/events HTTP/1.1\r\nHost: x\r\n"
    request += f"Authorization: Bearer {tight.token}\r\n\r\n"
    with ExitStack() as stack:
        clients = [connect(stack, tight, request) for _ in range(CLIENTS)]
        assert is_healthy(tight)
        assert Counter(map(status_of, clients)) == {200: 64, 503: CLIENTS - 64}
        refusal = tight.http.get(f"/api/sweeps/{tight.held}/events")
        assert "limit of 64 event streams" in refusal.text and refusal.headers["retry-after"]
        # A launch script still learns how its sweep ended.
        script = tight.popen("submit", "tiny", "--wait")
        tight.post(f"{script.stderr.readline().split('/')[-1].strip()}/cancel")
        assert script.wait(120) == 130

    def has_room():
        with ExitStack() as stack:
            return {status_of(connect(stack, tight, request)) for _ in range(64)} == {200}

    tight.until(has_room)


@pytest.mark.parametrize(
    "half",
    [
        "GET /health HTTP/1.1\r\nHost:",
        "GET /health HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{",
    ],
    ids=["head", "body"],
)
def test_half_sent_requests_make_room_for_others_and_are_not_held_for_long(tight, half):
    with ExitStack() as stack:
        clients = [connect(stack, tight, half) for _ in range(400)]
        assert is_healthy(tight)
        assert set(map(status_of, clients)) <= {408, 503}
        assert status_of(connect(stack, tight, half)) == 408
