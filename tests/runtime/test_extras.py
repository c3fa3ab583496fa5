import json
import sys

import pytest

from jaxreg.runtime.extras import import_extra


def test_an_installed_package_is_returned():
    assert import_extra("json", "plot") is json


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    with pytest.raises(ImportError, match=r"formulaic.*pip install '\.\[formula\]'"):
        import_extra("formulaic", "formula")
