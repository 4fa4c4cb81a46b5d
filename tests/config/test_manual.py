import re
from pathlib import Path

import pytest

from tests.config.loading import PATHS
from tests.config.tables import TABLES
from xsp.config import keys
from xsp.config.load import load

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "configuration.md").read_text("utf-8")
ROWS = {key: row for key, *row in re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? \| (.*) \|$", PAGE, re.MULTILINE)}


def test_the_page_lists_exactly_the_keys_of_the_schema():
    assert list(ROWS) == list(keys.FIELDS)


@pytest.mark.parametrize("key", keys.FIELDS)
def test_the_page_gives_each_default_and_choice(key):
    default, meaning = ROWS[key]
    assert (default == "required") == keys.FIELDS[key].is_required()
    assert default == "required" or load([*PATHS, f"{key}={default}"]) == load(PATHS)
    assert all(f"`{choice}`" in meaning for choice in keys.choices(key))


def test_the_example_on_the_page_loads(tmp_path):
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load([str(tmp_path / "job.yaml")]).optim.lr == 2e-5


@pytest.mark.parametrize("name", TABLES)
def test_the_page_on_other_trainers_has_the_tables_that_the_code_uses(name):
    assert f"\n\n{TABLES[name]}\n\n" in (DOCS / "other-trainers.md").read_text("utf-8") + "\n"
