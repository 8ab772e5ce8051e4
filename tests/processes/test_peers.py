"""The ranks' meeting, with strangers and tampering on sockets of the test's own."""

import os
import queue
import socket
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from threading import Thread

import pytest

from stabsearch.processes.peers import LOOPBACK, Peers, Rendezvous

PLACE = Rendezvous(
    rank=0, world_size=2, local_rank=0, local_world_size=2, host=LOOPBACK, key=os.urandom(32)
)
WAIT_SECONDS = 20


def started(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def first_rank():
    """What it will gather, and its port."""
    heard = queue.Queue()
    gathered = started(lambda: Peers(PLACE, heard.put).all_gather("first"))
    return gathered, heard.get(timeout=WAIT_SECONDS).port


def second_rank(port, value, **changes):
    place = replace(PLACE, rank=1, port=port, **changes)
    return started(lambda: Peers(place, print).all_gather(value))


@pytest.mark.parametrize("stranger", ["closes", "is silent", "says a little", "talks", "has a key"])
def test_a_stray_connection_does_not_keep_the_ranks_from_meeting(stranger):
    gathered, port = first_rank()
    with socket.create_connection((LOOPBACK, port)) as stray:
        if stranger == "closes":
            stray.close()
        elif stranger == "has a key":
            assert second_rank(port, "stranger", key=b"another").exception(WAIT_SECONDS)
        else:
            stray.sendall(
                {"talks": b"GET / HTTP/1.1\r\n" * 9, "says a little": b"G"}.get(stranger, b"")
            )
        second = second_rank(port, "second")
        assert gathered.result(WAIT_SECONDS) == second.result(WAIT_SECONDS) == ["first", "second"]


def test_a_message_that_was_changed_on_its_way_is_not_read():
    gathered, port = first_rank()

    def copy(source, target):
        while chunk := source.recv(2**16):
            target.sendall(chunk.replace(b"second", b"forged"))

    with ExitStack() as stack:
        relay = stack.enter_context(socket.create_server((LOOPBACK, 0)))

        def serve():
            while True:
                near = stack.enter_context(relay.accept()[0])
                far = stack.enter_context(socket.create_connection((LOOPBACK, port)))
                started(lambda near=near, far=far: copy(near, far))
                started(lambda near=near, far=far: copy(far, near))

        started(serve)
        second_rank(relay.getsockname()[1], "second")
        assert isinstance(gathered.exception(WAIT_SECONDS), EOFError)
