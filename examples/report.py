"""The research assistant's report. Its only links are made here, and each leads to a paper that was fetched."""

import re
from pathlib import Path

from papers import Paper

from agent_fsm.cli.terminal import printable

EXCERPT = 1500
REMOVED = "(unverified reference removed)"

_REFERENCE = re.compile(
    r"""
      \[ (?!0,) \s* \^? (?P<numbers> \d+ (?:\s*[,;\u2013-]\s*\d+)* ) \s* \]    # [1], [1, 3] or [1-3], but not [0, 1]
    | (?: \b(?:https?|ftp):// | \bwww\. | \b(?:doi:\s*)?10\.\d{4,}/            # A URL, a DOI or an address
        | \b[\w.-]{1,80} (?: \.(?:com|org|net|edu|gov|io)/ | @(?=[\w-]+\.\w) )
      ) [^\s<>()\[\]]* [^\s<>()\[\].,;:]
    | \barXiv: \s* [\w./-]* \d
    | [(\[] (?-i:[A-Z]) [^()\[\]]{0,80} (?:,|\bal\.) \s* (?:19|20)\d\d [a-z]? [)\]]  # (Smith et al., 2020)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BIBLIOGRAPHY = re.compile(r"^[#* ]*(references|bibliography|sources|works cited)[* ]*(:|$)", re.I | re.M)


def as_text(text: str) -> str:
    """One line of Markdown that shows exactly these words: no markup, HTML, maths or link of theirs takes effect."""
    return _as_paragraph(_escaped(text))


def _escaped(text: str) -> str:
    line = printable(re.sub(r"\s+", " ", text))
    return re.sub(r"[\\`*_\[\]<>#|~&$]|:(?=//)|(?<=www)\.", r"\\\g<0>", line, flags=re.IGNORECASE)


def _as_paragraph(line: str) -> str:
    """So that it does not begin a list or a rule."""
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", line.strip())


def with_citations(text: str, links: dict[str, str]) -> str:
    """A model's paragraph as Markdown. A number in `links` becomes a link, and any other reference is removed."""
    pieces, end = [], 0
    for found in _REFERENCE.finditer(text):
        numbers = re.sub(r"(\d{1,3})\s*[\u2013-]\s*(\d{1,3})\b", _spell_out, found["numbers"] or "")
        cited = [f"[\\[{n}\\]]({links[n]})" if n in links else REMOVED for n in re.findall(r"\d+", numbers)]
        before = re.sub(r"!$", r"\\!", _escaped(text[end : found.start()]))  # Or the link would be an image.
        pieces += [before, " ".join(dict.fromkeys(cited)) or REMOVED]
        end = found.end()
    return _as_paragraph("".join([*pieces, _escaped(text[end:])]))


def _spell_out(span: re.Match[str]) -> str:
    return ",".join(map(str, range(int(span[1]), int(span[2]) + 1)))


def write_report(path: Path, topic: str, model: str, papers: list[Paper], answer: str, remark: str) -> None:
    links = {str(number): paper.link for number, paper in enumerate(papers, 1) if paper.summary}
    answer = _BIBLIOGRAPHY.split(answer)[0]  # The model's own list could give a real number to an invented title.
    blocks = [
        f"# Research report: {as_text(topic)}",
        f"{len(links)} of {len(papers)} papers summarised by {as_text(model)}. "
        "A model can be wrong, so each summary is followed by its source's own words.",
        *(with_citations(paragraph, links) for paragraph in re.split(r"\n\s*\n", answer)),
        remark and f"**Note:** {as_text(remark)}",
    ]
    for number, paper in enumerate(papers, 1):
        quoted = paper.text if len(paper.text) <= 2 * EXCERPT else f"{paper.text[:EXCERPT]}…"
        if paper.summary:
            summary = f"**Summary:** {with_citations(paper.summary, {})}"
        else:
            summary = f"**Not summarised:** {as_text(paper.fault or 'The run ended first.')}"
        blocks += [
            f"## {number}. [{as_text(paper.title)}]({paper.link})",
            as_text(paper.note),
            summary,
            quoted and f"> {as_text(quoted)}",
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")
