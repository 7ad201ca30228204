"""Fixtures for a console whose store is in `tmp_path`."""

import html
import re

import pytest

from afterword.config.settings import Settings
from afterword.console import ingest
from afterword.console.app import create_app
from afterword.console.store import open_database


@pytest.fixture
def store(tmp_path):
    """Yield a connection to an empty store."""
    with open_database(tmp_path) as store:
        yield store


@pytest.fixture
def insert_rows(store):
    """Return a function that inserts its arguments into the store, and commits."""

    def insert_rows(*rows):
        with store:
            ingest.insert_rows(store, rows)

    return insert_rows


@pytest.fixture
def http_client(tmp_path):
    """Return a Flask test client for a console without a token."""
    return create_app(tmp_path, Settings()).test_client()


@pytest.fixture
def get_page_text(http_client):
    """Return a function that requests a page, asserts status 200, and returns its text without markup."""

    def get_page_text(path, **query):
        response = http_client.get(path, query_string=query or None)
        assert response.status_code == 200
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())

    return get_page_text
