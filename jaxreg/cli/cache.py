"""JAX's compilation cache. JAX executes its entries, so only its owner may write to it."""

import contextlib
import glob
import os
import re
import stat
from pathlib import Path

import jax
import platformdirs

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_CACHE_WARNING = re.compile(
    r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"
)


def enable_cache() -> str | None:
    """Cache compiled programs if there is a private directory. Return a warning, if any."""
    configured = jax.config.jax_compilation_cache_dir
    directory = platformdirs.user_cache_path("jaxreg") if configured is None else Path(configured)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if configured is not None and (not configured or "://" in configured):
        return None
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        if not _make_private(directory, is_default=configured is None):
            return (
                f"not caching compiled programs, since other users can write to {str(directory)!r}"
            )
    except OSError:  # such as a read-only home directory
        return None
    jax.config.update("jax_compilation_cache_dir", str(directory))
    return None


def handle_cache_warning(message: str) -> bool:
    """Return whether JAX issued `message` about its cache, and if so delete the program's entries.

    JAX writes entries in place and never replaces one, so a truncated entry would be permanent.
    Its warning is the only report of that.
    """
    if match := _CACHE_WARNING.match(message):
        _delete_entries(Path(jax.config.jax_compilation_cache_dir), f"{glob.escape(match[2])}-*")
    return match is not None


def _make_private(directory: Path, is_default: bool) -> bool:
    """Return whether `directory` can be trusted. Only the default one has its mode changed."""
    if os.name != "posix":
        return True
    status = directory.stat()
    is_shared = bool(status.st_mode & _WRITABLE_BY_OTHERS)
    if status.st_uid != os.geteuid() or (is_shared and not is_default):
        return False
    if is_default:
        directory.chmod(stat.S_IRWXU)
        if is_shared:
            _delete_entries(directory, "*")
    elif status.st_mode & (stat.S_IXGRP | stat.S_IXOTH):  # others can reach the entries
        os.umask(os.umask(0o077) | _WRITABLE_BY_OTHERS)
    return True


def _delete_entries(directory: Path, key_pattern: str) -> None:
    for path in directory.glob(f"{key_pattern}-cache"):
        with contextlib.suppress(OSError):
            path.unlink()
