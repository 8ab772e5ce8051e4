"""The `stabsearch` command, interrupted as soon as its standard input closes.

The server holds the other end of that pipe, so a sweep ends with its server however that ends,
and is never left on a GPU that the next server believes to be free.
"""

import os
import runpy
import signal
import threading
import time

GRACE_SECONDS = 20


def _end_with_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # the server gave this process a group of its own


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    runpy.run_module("stabsearch", run_name="__main__")
