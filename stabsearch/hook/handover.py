"""Have the import server run this Python's script, in a process that has its libraries already.

This process stays as a stand-in: it passes signals on, and exits as the script does.
"""

from __future__ import annotations

import json
import os
import sys

# Holds the server's socket, and the prefix of the Python that it runs, as JSON.
VARIABLE = "STABSEARCH_IMPORT_SERVER"


def hand_over_if_served() -> None:
    """Have the server run the script and exit. Return only if this Python must run it."""
    if VARIABLE not in os.environ:
        return
    path, prefix = json.loads(os.environ[VARIABLE])
    words = getattr(sys, "orig_argv", [])[1:]
    if words[:1] == ["-u"]:
        words = words[1:]
    is_plain = bool(words) and (words[0] == "-m" or not words[0].startswith("-"))
    # The three streams, and the listing's own descriptor. No others would be passed on.
    if not is_plain or sys.prefix != prefix or len(os.listdir("/proc/self/fd")) > 4:
        return
    import signal
    import socket

    request = {"words": words, "environment": dict(os.environ), "path": sys.path}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(short_path(path))
        socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_PATH)])
        server.sendall(json.dumps(request).encode() + b"\n")
        answers = server.makefile()
        pid = int(answers.readline())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, frame: os.kill(pid, number))
        code = int(answers.readline() or 1)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def short_path(path: str) -> str:
    """Return a short path to a socket, whose address holds only about a hundred bytes."""
    folder, name = os.path.split(path)
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}"
