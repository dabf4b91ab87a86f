"""Writing a file so that a crash never leaves half of it under its name."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]
REMEDIES = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "the disk is full. Free some space")
REMEDIES |= dict.fromkeys((errno.EACCES, errno.EROFS), "its folder is read-only. Allow writing")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A hidden neighbour of `path` to write to. It takes the name once the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is not a regular file.")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    # Made here, so that a private file's replacement is never readable by others.
    try:
        draft.touch(mode=target.stat().st_mode & 0o777 if target.exists() else 0o666)
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno not in REMEDIES or str(error.filename or draft) != str(draft):
            raise
        raise OSError(f"Cannot write {path}: {REMEDIES[error.errno]}, or write elsewhere.") from error
    finally:
        with suppress(OSError):  # a read-only folder refuses this too
            draft.unlink()


def check_output(output: Path | None, *inputs: Path | None, is_folder: bool = False) -> None:
    """Before any work is done: no command overwrites an input, or writes where it would be read."""
    if output is None:
        return
    if not output.resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {output}: its folder does not exist.")
    for given in (path for path in inputs if path and path.exists()):
        if output.exists() and output.samefile(given):
            raise ValueError(f"{output} is an input of this command. Write to another file.")
        if output.resolve().is_relative_to(given.resolve()) and (is_folder or output.suffix in ("", ".parquet", ".pq")):
            raise ValueError(f"{output} is inside the input folder {given}. Write it elsewhere.")
