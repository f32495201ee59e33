import os

import pytest


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch, request):
    """Keys and proxies of the machine that runs the tests must not reach the scripted servers."""
    if not request.path.name.startswith("test_local"):
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_")) or name.upper().endswith(
                ("_PROXY", "_API_KEY")
            ):
                monkeypatch.delenv(name)
