"""Run a command so that the kernel keeps it from the user's files, whatever language it is in.

Landlock refuses every write outside the writable folders. Where mounts are allowed, the command's
own folder is first covered by an overlay, so that any program may write there and change nothing.
This file is run as a script, with the command as its arguments.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import struct
import sys
from contextlib import suppress
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
# From the kernel's headers. The calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
# Writing, removing and making files of each kind; version 2 adds moving, and 3 truncating.
_WRITE_RIGHTS = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}
_SYSTEM = ["/dev", "/proc", "/sys"]


def landlock_version() -> int:
    """Return the kernel's version of Landlock, or 0 where it has none or has it off."""
    if sys.platform != "linux":
        return 0
    return max(0, int(_LIBC.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _allow_writes_only_in(folders: list[str]) -> None:
    rights = _WRITE_RIGHTS[min(landlock_version(), 3)]
    rules = _checked(
        _LIBC.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    )
    for folder in filter(os.path.isdir, folders):
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _checked(_LIBC.syscall(_ADD_RULE, rules, _PATH_BENEATH, rule, 0))
    _checked(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_LIBC.syscall(_RESTRICT_SELF, rules, 0))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    words = [os.fsencode(each) for each in (source, target, kind)]
    _checked(_LIBC.mount(*words, ctypes.c_ulong(flags), os.fsencode(options)))


def _enter_own_mounts() -> str:
    """Enter a new mount namespace, and return the options that an overlay needs in it."""
    if _LIBC.unshare(_CLONE_NEWNS) == 0:
        return ",redirect_dir=on"
    user = os.geteuid()
    group = os.getegid()
    _checked(_LIBC.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    # In a user namespace, an overlay cannot copy a file of another owner or group.
    if (os.stat(".").st_uid, os.stat(".").st_gid) != (user, group):
        raise PermissionError
    return ",userxattr"


def _overlay(folder: str, layers: str, writable: list[str]) -> None:
    options = _enter_own_mounts()
    _mount("", "/", "", _MS_REC | _MS_SLAVE)
    inside = [each for each in writable if each.startswith(f"{folder}/") and os.path.isdir(each)]
    kept = {each: os.open(each, os.O_PATH) for each in inside}
    for name in ("upper", "work"):
        os.makedirs(os.path.join(layers, name))
    # By descriptor, since a path may hold a comma or a colon.
    lower, own = (f"/proc/self/fd/{os.open(each, os.O_PATH)}" for each in (folder, layers))
    options = f"lowerdir={lower},upperdir={own}/upper,workdir={own}/work{options}"
    _mount("overlay", folder, "overlay", 0, options)
    for each, descriptor in kept.items():
        _mount(f"/proc/self/fd/{descriptor}", each, "", _MS_BIND)
    os.chdir(folder)


def _can_overlay(folder: str, layers: str, writable: list[str]) -> bool:
    """Try the overlay in a process of its own, since a namespace cannot be left."""
    if sys.platform != "linux" or any(f"{folder}/".startswith(f"{each}/") for each in writable):
        return False
    with open("/proc/self/mountinfo", "rb") as table:
        mounts = [line.split()[4].decode("unicode_escape").encode("latin-1") for line in table]
    if any(mount.startswith(os.fsencode(os.path.join(folder, ""))) for mount in mounts):
        return False  # an overlay would hide what is mounted inside it
    child = os.fork()
    if not child:
        with suppress(OSError):
            _overlay(folder, layers, writable)
            os._exit(0)
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def confine(hook: dict[str, Any]) -> None:
    """Confine this process. `hook` has the hook's arguments, and gains any overlaid folder."""
    folder = os.getcwd()
    writable = hook["writable"]
    if _can_overlay(folder, os.path.join(hook["scratch"], "tried"), writable):
        _overlay(folder, os.path.join(hook["scratch"], "overlay"), writable)
        hook["overlaid"] = [folder]
    if landlock_version():
        _allow_writes_only_in([*_SYSTEM, *writable, *hook["overlaid"]])


def main(variable: str, *command: str) -> None:
    """`variable` holds the arguments of the hook that the command's Pythons install."""
    hook = json.loads(os.environ[variable])
    confine(hook)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, variable: json.dumps(hook)})
    except OSError as error:
        sys.exit(
            f"Cannot start {command[0]}: {error.strerror}. Give the program and its arguments as "
            "separate words, as in `python train.py`: no shell reads them."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
