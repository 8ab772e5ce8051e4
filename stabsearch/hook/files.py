"""Send this process's use of files through a `Shadow`, by wrapping what takes a path."""

from __future__ import annotations

import builtins
import functools
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .imports import Patch
from .opened import OpenedLog
from .shadow import Content, Shadow

Function = Callable[..., Any]
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FLAGS_OF_MODE = {
    "w": os.O_TRUNC,
    "a": os.O_WRONLY | os.O_APPEND,
    "x": os.O_CREAT | os.O_EXCL,
    "+": os.O_RDWR,
}
# Libraries that open files from C++ or Rust: each function, its path's position and keyword, and
# what it does there.
_NATIVE = {
    "torch.serialization": [("save", 1, "f", "save"), ("load", 0, "f", "read")],
    "torch.jit": [("save", 1, "f", "save"), ("load", 0, "f", "read")],
    "safetensors": [
        ("serialize_file", 1, "filename", "save"),
        ("safe_open", 0, "filename", "read"),
    ],
    "tokenizers": [("Tokenizer.save", 1, "path", "write")],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", "save"),
        ("read_table", 0, "source", "read"),
    ],
    "h5py": [("File.__init__", 1, "name", "by mode")],
    "cv2": [("imwrite", 0, "filename", "save"), ("imread", 0, "filename", "read")],
    "pyarrow": [("memory_map", 0, "path", "by mode"), ("OSFile", 0, "path", "by mode")],
    "sqlite3.dbapi2": [("connect", 0, "database", "write")],
}


class _Wrapped:
    """Stands for a built-in function: it is no method in a class, and is found in `os`'s sets."""

    def __init__(self, files: Files, original: Function, redirected: Function) -> None:
        functools.update_wrapper(self, original)
        self._files = files
        self._original = original
        self._redirected = redirected

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._files.is_unwrapped:
            return self._original(*args, **kwargs)
        with self._files.unwrapped():
            return self._redirected(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        module = "os" if self._original.__module__ == "posix" else "io"
        return _function, (module, self._original.__name__)


def _function(module: str, name: str) -> Any:
    return getattr(__import__(module), name)


def _flags_of(mode: str) -> int:
    flags = 0
    for letter in mode:
        flags |= _FLAGS_OF_MODE.get(letter, 0)
    return flags


class _Listing:
    """What `os.scandir` gives."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])


class Files:
    def __init__(self, shadow: Shadow, log: OpenedLog) -> None:
        self._shadow = shadow
        self._log = log
        self._thread = threading.local()

    @property
    def is_unwrapped(self) -> bool:
        return bool(getattr(self._thread, "is_unwrapped", False))

    @contextmanager
    def unwrapped(self, is_on: bool = True) -> Iterator[None]:
        """This thread sees the real file system."""
        before = self.is_unwrapped
        self._thread.is_unwrapped = is_on
        try:
            yield
        finally:
            self._thread.is_unwrapped = before

    def wrap_the_standard_library(self) -> None:
        looks = ("stat", "lstat", "statvfs", "access", "readlink", "chdir", "listxattr", "getxattr")
        redirections: dict[str, Function] = {
            "open": self._os_open,
            "mkdir": self._create,
            "symlink": self._symlink,
            "link": self._link,
            "listdir": self._listdir,
            "scandir": self._scandir,
            **dict.fromkeys(looks, self._look),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), self._change),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._delete),
            **dict.fromkeys(("rename", "replace"), self._move),
        }
        for name in redirections.keys() & vars(os).keys():
            setattr(os, name, _Wrapped(self, getattr(os, name), redirections[name]))
        builtins.open = io.open = _Wrapped(self, io.open, self._open)

    def library_patches(self) -> dict[str, Patch]:
        return {name: functools.partial(self._wrap_library, _NATIVE[name]) for name in _NATIVE}

    def _wrap_library(self, functions: list[tuple[str, int, str, str]], module: Any) -> None:
        for dotted, position, keyword, use in functions:
            owner_name, _, name = dotted.rpartition(".")
            owner = getattr(module, owner_name, None) if owner_name else module
            if hasattr(owner, name):
                setattr(owner, name, self._native(getattr(owner, name), position, keyword, use))

    def _native(self, original: Function, position: int, keyword: str, use: str) -> Function:
        def place(path: Any, mode: str) -> Any:
            if not isinstance(path, (str, os.PathLike)) or str(path).startswith((":", "file:")):
                return path  # a buffer, or one of SQLite's special names
            mode = {"read": "r", "write": "r+", "save": "w"}.get(use, mode)
            with self.unwrapped():
                return self._place(path, _flags_of(mode), "state" if use == "save" else "data")

        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            mode = kwargs.get("mode", args[position + 1] if len(args) > position + 1 else "r")
            if keyword in kwargs:
                kwargs[keyword] = place(kwargs[keyword], mode)
            elif len(args) > position:
                args = (*args[:position], place(args[position], mode), *args[position + 1 :])
            return original(*args, **kwargs)

        return redirected

    def _resolved(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str:
        if isinstance(path, int):
            return self._shadow.resolved(f"/proc/self/fd/{path}")
        start = "" if dir_fd is None else self._resolved(dir_fd)
        return self._shadow.resolved(os.path.join(start, os.fsdecode(path)), follow=follow)

    def _place(self, path: Any, flags: int, content: Content, dir_fd: int | None = None) -> Any:
        """The path to open in place of `path`."""
        if isinstance(path, int) or not os.fspath(path):
            return path
        if not flags & _WRITES:
            self._log.note(path, "read")
            return self._seen(path, dir_fd)
        real = self._resolved(path, dir_fd)
        if flags == os.O_RDWR:
            self._log.note(real, "read")
        self._log.note(real, "written")
        if flags & os.O_APPEND:
            content = "lines"
        if flags & os.O_EXCL:
            place = self._shadow.for_creating(real, content)
        else:
            place = self._shadow.for_writing(real, content, truncates=bool(flags & os.O_TRUNC))
        return self._or_as_given(place, real, path)

    def _seen(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
        if isinstance(path, int) or self._shadow.is_empty or not os.fspath(path):
            return path
        real = self._resolved(path, dir_fd, follow=follow)
        return self._or_as_given(self._shadow.for_reading(real), real, path)

    def _or_as_given(self, place: str, real: str, path: Any) -> Any:
        """A file that is not redirected keeps its name, if that leads the system to it."""
        if place != real:
            return place
        given = os.fsdecode(path)
        is_direct = os.path.realpath(given) == real and os.path.isdir(os.path.dirname(given) or ".")
        return path if is_direct else real

    def _open(self, call: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # which chooses the path, and opens it with `os.open`
            with self.unwrapped(False):
                return call(file, mode, *args, **kwargs)
        place = self._place(file, _flags_of(mode), "data" if "b" in mode else "text")
        if place is file:
            return call(file, mode, *args, **kwargs)
        try:
            return call(place, mode, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(file)
            raise

    def _os_open(self, call: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return call(self._place(path, flags, "text", kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _look(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", call.__name__ not in ("lstat", "readlink"))
        return call(self._seen(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)

    def _change(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", True)
            real = self._resolved(path, kwargs.get("dir_fd"), follow=follow)
            path = self._shadow.for_writing(real)
        return call(path, *args, **kwargs)

    def _create(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        real = self._resolved(path, kwargs.get("dir_fd"), follow=False)
        return call(self._shadow.for_creating(real), *args, **kwargs)

    def _symlink(self, call: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        self._shadow.note_link()
        return self._create(functools.partial(call, src), dst, *args, **kwargs)

    def _link(self, call: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
        source = self._shadow.for_writing(self._resolved(src, kwargs.get("src_dir_fd")))
        target = self._resolved(dst, kwargs.get("dst_dir_fd"), follow=False)
        return call(source, self._shadow.for_creating(target))

    def _delete(self, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
        real = self._resolved(path, dir_fd, follow=False)
        self._log.note(real, "written")
        self._shadow.delete(real, is_folder=call.__name__ == "rmdir")

    def _move(self, call: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._resolved(src, kwargs.get("src_dir_fd"), follow=False)
        target = self._resolved(dst, kwargs.get("dst_dir_fd"), follow=False)
        self._log.note(target, "written")
        self._shadow.move(source, target)

    def _changed_entries(self, path: Any) -> list[Any] | None:
        """None for a folder that is as it really is."""
        if self._shadow.is_empty or isinstance(path, bytes):
            return None
        real = self._resolved("." if path is None else path)
        return self._shadow.entries(real) if self._shadow.has_changed(real) else None

    def _listdir(self, call: Function, path: Any = None) -> Any:
        entries = self._changed_entries(path)
        if entries is None:
            return call(None if path is None else self._seen(path))
        return [entry.name for entry in entries]

    def _scandir(self, call: Function, path: Any = None) -> Any:
        entries = self._changed_entries(path)
        if entries is None:
            return call(None if path is None else self._seen(path))
        return _Listing(entries)
