"""Where the research assistant finds papers: on arXiv, or in a folder. Everything here blocks."""

import os
import re
import threading
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from urllib.parse import quote
from urllib.request import BaseHandler, build_opener, install_opener
from urllib.response import addinfourl
from xml.etree import ElementTree

from agent_fsm import File, ToolError, errors

ARXIV_URL = "https://export.arxiv.org/api/query"
MAX_CHARS = 12_000
"""How much of a file is read. It fits a small model's context."""


@dataclass(frozen=True)
class Paper:
    title: str
    link: str
    text: str = ""
    note: str = ""
    """Its authors and date, or how much of it was read."""
    fault: str = ""
    """Why it has no text, or no summary."""
    summary: str = ""


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


class Arxiv:
    """The `arxiv` package pages, retries, and keeps to arXiv's limit of one request in three seconds."""

    def __init__(self, url: str = ARXIV_URL) -> None:
        self.identity = url
        """What a stored run must have had, to be resumed with this source."""
        self._url, self._inspector = url, _Inspector()
        self._lock = threading.Lock()

    def may_widen(self, query: str) -> bool:
        """Whether to search for more than this. One with a field, such as `au:knuth`, is meant exactly."""
        return not re.search(r"\b(ti|au|abs|co|jr|cat|rn|id|all|submittedDate):\S", query)

    def search(self, query: str, count: int) -> list[Paper]:
        with self._lock:  # The client keeps its pace only for one caller at a time.
            return self._search(query, count)

    @cached_property
    def _client(self):
        import arxiv

        client, url = arxiv.Client(), self._url
        client.query_url_format = url.replace("{", "%7B").replace("}", "%7D") + ("&{}" if "?" in url else "?{}")
        install_opener(build_opener(self._inspector))
        return client

    def _search(self, query: str, count: int) -> list[Paper]:
        try:
            import arxiv
        except ImportError as error:
            raise ToolError('Searching arXiv needs the examples extra: pip install ".[examples]"') from error
        self._client.page_size = min(count, 100)
        try:
            results = list(self._client.results(arxiv.Search(query, max_results=count)))
        except arxiv.HTTPError as error:
            flaw = self._inspector.flaw or f"HTTP {error.status}"
            raise ToolError(f"{self._url} gave {flaw}. Try again later.") from error
        except (arxiv.ArxivError, OSError, HTTPException, ValueError) as error:
            raise ToolError(f"Can't search {self._url} ({type(error).__name__}). Check the URL and network.") from error
        papers = (
            Paper(
                title=result.title.strip(),
                link=f"https://arxiv.org/abs/{quote(result.get_short_id())}",
                text=" ".join(result.summary.split()),
                note=f"{_authors([author.name for author in result.authors])}, {result.published.year}",
            )
            for result in results
        )
        return list({paper.link: paper for paper in papers}.values())  # Pages can overlap.


class _Inspector(BaseHandler):
    """The package sets no timeout, and would take a refusal or a first page that is wrongly empty for a result."""

    flaw = ""

    def http_request(self, request):
        request.timeout = 30
        return request

    def http_response(self, request, response):
        with response:
            body, status, self.flaw = response.read(), response.status, ""
        try:
            feed = ElementTree.fromstring(body)
        except ElementTree.ParseError:
            feed = ElementTree.Element("nothing")
        if "/api/errors" in feed.findtext("{*}entry/{*}id", ""):
            raise ToolError(f"arXiv refused the query: {feed.findtext('{*}entry/{*}summary')}")
        if status == 200 and (total := feed.findtext("{*}totalResults")) is None:
            self.flaw = "a reply that is not an arXiv feed"
        elif status == 200 and total.strip() != "0" and feed.find("{*}entry") is None:
            self.flaw = "an empty page"
        # The package retries a 502, at arXiv's pace.
        vetted = addinfourl(BytesIO(body), response.headers, response.url, 502 if self.flaw else status)
        vetted.msg = response.msg
        return vetted

    https_request, https_response = http_request, http_response


def _authors(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and others"


class Folder:
    """Text and Markdown files at any depth, except hidden ones and the report, from which links are relative."""

    def __init__(self, folder: Path, report: Path) -> None:
        if not folder.is_dir():
            raise ToolError(f"There is no folder {folder}.")
        self._papers = [
            _read(path, quote(os.fsencode(Path(os.path.relpath(path, report.parent)).as_posix())))
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in (".txt", ".md", ".markdown")
            and path.is_file()
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
            and path.resolve() != report.resolve()
        ]
        self.identity = repr(self._papers)

    def may_widen(self, query: str) -> bool:
        """Any one word makes a match, so a model's phrases would bring in the whole folder."""
        return False

    def search(self, query: str, count: int | None) -> list[Paper]:
        """The papers that have most of the query's words come first. An empty query matches all."""
        wanted = words(query)
        scores = {p: sum(word in f"{p.title} {p.text}".casefold() for word in wanted) for p in self._papers}
        # A file that can't be read may be a match, so it is reported rather than passed over.
        found = [paper for paper in self._papers if scores[paper] or paper.fault or not wanted]
        return sorted(found, key=lambda paper: -scores[paper])[:count]


def _read(path: Path, link: str) -> Paper:
    name = os.fsencode(path.name).decode(errors="replace")  # One that is not UTF-8 can't be stored.
    try:
        file = File(path).attachment
    except errors.InputError as error:
        return Paper(name, link, fault=str(error))
    if file.media_type != "text/plain":
        return Paper(name, link, fault="It is a PDF, not text.")
    text = re.sub(r"\r\n?", "\n", file.data.decode())
    if not text.strip():
        return Paper(name, link, fault="It is empty.")
    note = f"Only the first {MAX_CHARS:,} characters were read." if len(text) > MAX_CHARS else ""
    heading, _, body = (text := text[:MAX_CHARS].strip()).partition("\n")
    if (title := re.match(r"#+\s+(\S.*)", heading)) and body:
        return Paper(title[1].strip(), link, body.strip(), note)
    return Paper(name, link, text, note)
