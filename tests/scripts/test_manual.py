"""The manual's links lead somewhere, and what it quotes is in the code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_references_names_are_in_the_headers_that_it_links():
    rows = [row for row in prose_of(ROOT / "docs/reference.md").splitlines() if "](../framework" in row]
    assert rows
    for row in rows:
        headers = "".join((ROOT / path).read_text() for path in re.findall(r"\]\(\.\./(framework[^)]*)", row))
        for name in re.findall(r"`(\w+)`", re.sub(r"\[[^]]*\]\(\w+\.md[^)]*\)", "", row)):
            assert re.search(rf"\b{name}\b", headers), name


def test_troubleshooting_quotes_real_messages():
    files = [
        file for folder in ("cli", "cmake", "framework", "kernels", "scripts") for file in (ROOT / folder).rglob("*")
    ]
    code = "".join(file.read_text() for file in files if file.suffix in (".cpp", ".sh", ".cmake"))
    code = re.sub(r'",?\s+"', "", code)  # Joins the pieces of a long string.
    of_other_programs = {"externally-managed-environment", "No module named", "torchrun: command not found"}
    cells = re.findall(r"^\| (`.*?) \|", prose_of(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    messages = {message for cell in cells for message in re.findall(r"`(.*?)`", cell)}
    assert {message for message in messages if message not in code} == of_other_programs
