"""Fixtures for the tests of flags."""

import logging

import pytest

from megatron_lite.messages import log


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", lambda text, *values: said.append(text % values))
    log.setLevel(logging.INFO)
    return said
