"""MkDocs's hooks. The pages are written for a git host, and these make a site of them that needs no host at all.

A page may link to any file of the repository. Each such file becomes a page of the site, and the link follows it.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
MOVED = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
FENCED = r"(?ms)^(`{3,}).*?^\1"
CODE_OR_LINK = re.compile(FENCED + r'|`[^`\n]+`|(?:(?<=\]\()|(?<=src="))(?P<path>[^\s()#:"]+)(?=[)#"])')
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> None:
    waiting = [ROOT / it for it in MOVED] + [Path(it.abs_src_path).resolve() for it in files.documentation_pages()]
    done = set()

    def add(uri: str, inclusion: InclusionLevel, **content: str) -> None:
        if earlier := files.get_file_from_path(uri):
            files.remove(earlier)
        files.append(File.generated(config, uri, inclusion=inclusion, **content))

    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        if path.is_file() and path.suffix != ".md":
            add(place_of(path), InclusionLevel.NOT_IN_NAV, abs_src_path=str(path))
        if has_page(path):
            text, targets = relinked(path)
            waiting += targets
            is_extra = page_of(path).startswith("repository/") or path.suffix not in (".md", ".ipynb")
            add(page_of(path), InclusionLevel.NOT_IN_NAV if is_extra else InclusionLevel.INCLUDED, content=text)


def place_of(path: Path) -> str:
    name = path.relative_to(ROOT).as_posix()
    outside = re.sub(r"/\.", "/dot-", f"repository/{name}")  # web servers hide what starts with a dot
    return MOVED.get(name) or (name.removeprefix("docs/") if name.startswith("docs/") else outside)


def has_page(path: Path) -> bool:
    """A picture, or any other file that is not text, is linked as it is."""
    return path.is_dir() or (path.suffix != ".svg" and b"\0" not in path.read_bytes())


def page_of(path: Path) -> str:
    return place_of(path) + (".md" if has_page(path) and path.suffix != ".md" else "")


def relinked(path: Path) -> tuple[str, list[Path]]:
    """Return the file's page with its links changed for the site, and the files that they lead to."""
    targets = []

    def change(found: re.Match) -> str:
        if not found["path"]:
            return found[0]
        target = (path.parent / found["path"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return found[0]  # for MkDocs to report
        targets.append(target)
        return posixpath.relpath(page_of(target), posixpath.dirname(page_of(path)) or ".")

    text = CODE_OR_LINK.sub(change, as_markdown(path))
    if path.is_file() and path.suffix != ".md":
        name = posixpath.basename(place_of(path))
        text = re.sub(
            r"(?m)^# .*", lambda title: f"{title[0]}\n\n[Download]({name}){{ download .md-button }}", text, count=1
        )
    return text, targets


def as_markdown(path: Path) -> str:
    opening = f"{NOT_SEARCHED}# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(it.name for it in path.iterdir() if not it.name.startswith((".", "__pycache__")))
        return opening + "\n".join(f"- [`{it}`]({path.name}/{it})" for it in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [(it["cell_type"], "".join(it["source"])) for it in json.loads(text)["cells"]]
        return "\n\n".join(source if kind == "markdown" else fenced(source, "python") for kind, source in cells)
    return in_dialect(text) if path.suffix == ".md" else opening + fenced(text, path.suffix[1:] or "text")


def in_dialect(text: str) -> str:
    """Unlike a git host, MkDocs needs four spaces inside a list, and no backslash before a bar in a table's code."""

    def bars(row: str) -> str:
        return re.sub("`[^`]+`", lambda code: code[0].replace(r"\|", "|"), row)

    text = re.sub(FENCED + r"|^ {2,3}(?=\S)", lambda found: found[0] if found[1] else "    ", text)
    return re.sub(FENCED + r"|^ *\|[^\n]*", lambda found: found[0] if found[1] else bars(found[0]), text)


def fenced(code: str, language: str) -> str:
    fence = "```" + max(re.findall("`+", code), key=len, default="")
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def on_post_build(config: MkDocsConfig) -> None:
    """Let search work from a folder, where a browser starts no worker from a file. The theme's own way is on a CDN."""
    site = Path(config.site_dir)
    [worker] = site.glob("assets/javascripts/workers/search.*.min.js")
    url = f"URL.createObjectURL(new Blob([{json.dumps(worker.read_text(encoding='utf-8'))}]))"
    script = f'if (location.protocol == "file:") Worker = class extends Worker {{ constructor() {{ super({url}) }} }}'
    (site / config.extra["polyfills"][0]).write_text(script, encoding="utf-8")
