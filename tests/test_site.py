"""The site builds, shows what a git host shows, leads nowhere else by itself, and can be searched from a folder."""

import os
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from building.hooks import page_of
from support.browser import opened

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[1]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.ids, self.links, self.loads, self.tags = {""}, [], [], Counter()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags[tag] += 1
        self.ids.add(attributes.get("id"))
        (self.links if tag == "a" else self.loads).extend(attributes[it] for it in ("href", "src") if it in attributes)


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    quiet = os.environ | {"NO_MKDOCS_2_WARNING": "1"}
    return subprocess.run(command, cwd=root, env=quiet, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    built = build(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert built.returncode == 0, built.stderr
    return folder


def test_every_link_and_anchor_leads_somewhere_and_nothing_is_loaded_from_another_host(site):
    # 404.html is shown under any address, so its links start at the server's root.
    pages = {path: Page(path.read_text("utf-8")) for path in site.rglob("*.html") if path.name != "404.html"}
    assert {site / "index.html", site / "contributing.html", site / "api/trainers.html"} <= pages.keys()
    broken = []
    for path, page in pages.items():
        for url in map(urlsplit, [*page.loads, *(it for it in page.links if not it.startswith("https://"))]):
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            ids = pages[target].ids if target in pages else {""}
            if url.netloc or not (target.is_relative_to(site) and target.is_file() and unquote(url.fragment) in ids):
                broken.append(f"{path.relative_to(site)}: {url.geturl()}")
    assert broken == []


def test_pages_have_the_same_lists_tables_and_code_as_on_a_git_host(site):
    """MkDocs's Markdown is not CommonMark: it wants a blank line before a list, and four spaces inside one."""

    def shape(html):
        return {tag: Page(html).tags[tag] for tag in ("li", "ol", "ul", "td", "pre", "h2", "h3", "img")}

    on_a_host, in_the_site = {}, {}
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")):
        html = (site / page_of(path)).with_suffix(".html").read_text("utf-8")
        in_the_site[page_of(path)] = shape(html[html.index("<article") : html.index("</article>")])
        on_a_host[page_of(path)] = shape(MarkdownIt().enable("table").render(path.read_text("utf-8")))
    assert in_the_site == on_a_host


def test_search_leads_to_a_method_without_a_server(site):
    with opened(site / "index.html") as page:
        page.get_by_placeholder("Search").press_sequentially("save_model")
        page.locator(".md-search-result__link[href*='methods.html'][href$='#save_model']").click()
        page.wait_for_url("**/api/methods.html*")
