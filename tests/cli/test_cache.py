import os
import stat
import subprocess
import sys

import jax
import pytest

from jaxreg.cli.cache import enable_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME and modes")


@pytest.fixture
def default_directory(tmp_path, monkeypatch):
    """The default cache directory, with none configured and a umask that lets the group write."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    configured, umask = jax.config.jax_compilation_cache_dir, os.umask(0o002)
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "jaxreg"
    jax.config.update("jax_compilation_cache_dir", configured)
    os.umask(umask)


def test_a_new_directory_is_private(default_directory):
    assert enable_cache() is None
    assert jax.config.jax_compilation_cache_dir == str(default_directory)
    assert stat.S_IMODE(default_directory.stat().st_mode) == 0o700


def test_entries_that_others_could_have_written_are_deleted(default_directory):
    default_directory.mkdir()
    (default_directory / "jit_fit-0-cache").touch()
    enable_cache()
    assert list(default_directory.iterdir()) == []
    assert stat.S_IMODE(default_directory.stat().st_mode) == 0o700


def test_a_configured_directory_that_others_can_write_is_unused(default_directory):
    default_directory.mkdir()
    jax.config.update("jax_compilation_cache_dir", str(default_directory))
    assert "other users can write" in enable_cache()
    assert jax.config.jax_compilation_cache_dir is None
    assert stat.S_IMODE(default_directory.stat().st_mode) == 0o775


def test_the_directory_of_another_user_is_unused(default_directory, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert "other users can write" in enable_cache()
    assert jax.config.jax_compilation_cache_dir is None


def test_a_directory_that_cannot_be_created_disables_the_cache(default_directory):
    default_directory.touch()
    assert enable_cache() is None
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.slow
def test_a_truncated_entry_is_replaced_without_a_message(line_csv, tmp_path):
    command = [sys.executable, "-m", "jaxreg", "fit", line_csv, "--target", "y", "--json"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    expected = subprocess.check_output(command, env=environment)
    entry = max((tmp_path / "cache").glob("*-cache"), key=os.path.getsize)
    os.truncate(entry, 100)
    actual = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert (actual.stdout, actual.stderr) == (expected, b"")
    assert entry.stat().st_size > 100
