import os
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from bitflip.runs.folder import RunFolder

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("BITFLIP_TEST_FILES", Path(__file__).parents[2] / "shared"))

pytest.register_assert_rewrite("browser")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped_in_ci((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped_in_ci((yield), item)


def _failed_if_skipped_in_ci(report, node):
    """Otherwise a machine with no browser, sandbox, extra or data would pass, testing little."""
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("CI") == "true" and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[-1]}. In CI, only a test marked gpu may skip."
    return report


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data, which cannot be shipped with the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip(f"no reference data in {SHARED}: see docs/development.md")
    return SHARED


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def interrupt_after(monkeypatch):
    """Ctrl-C comes once so many shards are stored. It gives the growing list of their names."""

    def arrange(shards):
        put, stored = RunFolder.put, []

        def put_and_count(folder, name, result):
            put(folder, name, result)
            stored.append(name)
            if len(stored) == shards:
                raise KeyboardInterrupt

        monkeypatch.setattr(RunFolder, "put", put_and_count)
        return stored

    return arrange
