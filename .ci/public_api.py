"""Print the public items of the `tilewright` crate, from the pages that `cargo doc` wrote.

    public_api.py FOLDER LISTING

LISTING is the earlier listing, whose lines must stay as they are. Rustdoc's JSON needs a nightly compiler, and
leaves out what a crate takes from another, which here is everything.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
SECTION = re.compile(r'<h2 id="([\w-]+)"')
REEXPORT = re.compile(r'id="reexport\.[^"]*"><code>(.*?)</code>', re.DOTALL)
PROMISED_AUTO_TRAITS = re.compile(r" (Send|Sync) for ")
OPEN_ENUM = re.compile(r"(#\[non_exhaustive\]pub enum \w+) \{ ([\w, ]*), \}")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*tooltip[^>]*>.*?</a>", "", markup, flags=re.DOTALL)
    text = " ".join(html.unescape(re.sub("<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return text.replace("( ", "(").replace(", )", ")").removesuffix(",")


def describe(page: str) -> Iterator[str]:
    yield from map(plain, DECLARATION.findall(page) + REEXPORT.findall(page))
    parts = SECTION.split(page)
    for section, markup in zip(parts[1::2], parts[2::2], strict=True):
        headers = [(level == "3", plain(header)) for level, header in HEADER.findall(markup)]
        if section == "implementations":
            yield from (header if is_impl else f"  {header}" for is_impl, header in headers)
        elif section in ("trait-implementations", "foreign-impls"):
            yield from (header for is_impl, header in headers if is_impl)
        elif section == "synthetic-implementations":
            yield from filter(PROMISED_AUTO_TRAITS.search, (header for _, header in headers))


def with_later_variants(line: str, listed: list[str]) -> list[str]:
    """An enum that has gained variants keeps its listed line, and each of them gets a line of its own."""
    if not (now := OPEN_ENUM.fullmatch(line)):
        return [line]
    for before in filter(None, map(OPEN_ENUM.fullmatch, listed)):
        if before[1] == now[1] and now[2].startswith(f"{before[2]}, "):
            return [before[0], *(f"  variant {name}" for name in now[2].removeprefix(f"{before[2]}, ").split(", "))]
    return [line]


def main() -> None:
    root = Path(sys.argv[1])
    listed = [line.strip() for line in Path(sys.argv[2]).read_text().splitlines()]
    for path in sorted(root.rglob("*.html")):
        page = path.read_text()
        is_alias = path.name.startswith("type.")
        lines = [plain(text) for text in DECLARATION.findall(page)[:1]] if is_alias else list(describe(page))
        lines = [part for line in lines for part in with_later_variants(line, listed)]
        if lines:
            name = path.stem.split(".")[-1]
            print("::".join([root.name, *path.relative_to(root).parent.parts, *([] if name == "index" else [name])]))
            print(*(f"  {line}" for line in lines), sep="\n")


if __name__ == "__main__":
    main()
