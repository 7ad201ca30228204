"""Checks the generated tables and the internal links of the documentation."""

import re
from pathlib import Path

from docs.tables import generate_pages

ROOT = Path(__file__).parents[1]


def test_generated_tables_are_up_to_date():
    outdated_pages = [path.name for path, text in generate_pages() if path.read_text() != text]
    assert outdated_pages == [], "run `make generate`"


def test_internal_links_resolve_to_a_file_and_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ["", *anchors], f"{page.name} links to {file}#{anchor}"
