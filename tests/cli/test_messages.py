import re

import pytest

from jaxreg.cli.main import main
from jaxreg.cli.messages import REMEDY_TRANSLATIONS, format_error
from jaxreg.errors import ConvergenceError, InputError, Remedy

OPTION = re.compile(r"--[a-z-]+")


def test_every_remedy_has_a_translation():
    assert set(REMEDY_TRANSLATIONS) == set(Remedy)


def test_translations_name_only_options_that_exist(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    options = set(OPTION.findall(capsys.readouterr().out))
    assert set(OPTION.findall(" ".join(REMEDY_TRANSLATIONS.values()))) <= options


def test_remedies_become_options_and_plain_text_is_unchanged():
    error = ConvergenceError("no convergence", remedies=[Remedy.USE_NEWTON, "rescale X"])
    assert format_error(error) == "no convergence; pass --solver newton, or rescale X"


def test_rows_count_from_one():
    error = InputError("missing value", column="x", row_index=0)
    assert format_error(error) == "missing value at row 1, column 'x'"
    assert error.row_index == 0


def test_a_column_name_that_equals_a_remedy_is_unchanged():
    error = InputError("missing value", column="use Ridge")
    assert format_error(error) == "missing value at column 'use Ridge'"


def test_an_exception_without_a_message_shows_its_type():
    assert format_error(MemoryError()) == "MemoryError"


def test_an_unexpected_exception_shows_its_type():
    assert format_error(KeyError("x")) == "KeyError: 'x'"
