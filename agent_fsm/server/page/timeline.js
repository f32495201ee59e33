// The list of events. They come in blocks, and only the blocks near the window hold any rows.

import { $, fill, h } from "./dom.js";
import { draftRow, progressRow, rawEvent, row } from "./rows.js";

const BLOCK = 50;
const GUESSED_ROW_HEIGHT = 28;

const [scroller, rows] = [$("#timeline"), $("#rows")];
const nearby = new IntersectionObserver(onCrossing, { root: scroller, rootMargin: "1000px 0px" });
const near = new Set();
/** For each block that holds rows, the last event that it has a row for. */
const filled = new Map();
let session = null;
let shown = { count: 0, at: null };
let atEnd = true;
let top = 0;

const blockOf = (seq) => rows.children[Math.floor((seq - 1) / BLOCK)];
const rowOf = (seq) => filled.has(blockOf(seq)) && blockOf(seq).children[(seq - 1) % BLOCK];

function onCrossing(entries) {
  for (const { target, isIntersecting } of entries)
    near[isIntersecting && target.isConnected ? "add" : "delete"](target);
  settle();
  if (atEnd) toEnd();
}

/** Fill the blocks that are near the window or hold the event being looked at, and empty the rest. */
function settle() {
  const wanted = new Set([...near, blockOf(session.seq)].filter(Boolean));
  const leaving = [...filled.keys()].filter((block) => !wanted.has(block)).map((block) => [block, block.offsetHeight]);
  for (const [block, height] of leaving) {
    block.style.height = `${height}px`;
    block.replaceChildren();
    filled.delete(block);
  }
  wanted.forEach(populate);
}

function populate(block) {
  const first = +block.dataset.first;
  const last = Math.min(first + BLOCK - 1, session.events.length);
  for (const event of session.events.slice(filled.get(block) ?? first - 1, last))
    block.append(mark(row(event, session)));
  block.style.height = "";
  filled.set(block, last);
}

function mark(element) {
  const seq = +element.dataset.seq;
  element.classList.toggle("later", seq > session.seq);
  element.classList.toggle("chosen", seq === session.at);
  return element;
}

function redraw(event) {
  const stale = event && rowOf(event.seq);
  if (!stale) return;
  const fresh = mark(row(event, session));
  fresh.lastChild.append(...stale.querySelectorAll(".raw"));
  stale.replaceWith(fresh);
}

/** Redraw the rows that later news has changed: a call's result or progress, or that a message is withheld. */
function redrawStale({ events, calls, progress, withheld }) {
  const redrawCall = (id) => redraw(calls.get(id)?.ToolStarted ?? calls.get(id)?.BranchStarted);
  for (const { type, result, key } of events.slice(shown.count))
    if (type === "ToolFinished" || type === "BranchFinished") redrawCall(key ?? result.call_id);
  for (const [id, line] of progress) if (line !== shown.progress?.get(id)) redrawCall(id);
  for (const id of withheld.slice(shown.withheld))
    redraw(events.find((event) => event.type === "MessageAccepted" && event.message_id === id));
}

function toEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  top = scroller.scrollTop;
}

// Only scrolling up lets go of the end. Rows that arrive below it must not.
scroller.onscroll = () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4) atEnd = session?.at === null;
  else if (scroller.scrollTop < top) atEnd = false;
  top = scroller.scrollTop;
};
const resizes = new ResizeObserver(() => atEnd && toEnd());
[scroller, rows, $("#draft")].forEach((element) => resizes.observe(element));

rows.onclick = ({ target }) => {
  const seq = +target.closest(".row")?.dataset.seq;
  const hasOwnUse = !target.isConnected || target.closest("a, button, details") || !getSelection().isCollapsed;
  if (seq && !hasOwnUse) session.scrub(seq === session.at ? null : seq);
};

$("#every").onchange = ({ target }) => {
  rows.classList.toggle("every", target.checked);
  rows.querySelector(".chosen")?.scrollIntoView({ block: "center" });
};

export function drawTimeline(current) {
  if (current !== session) {
    [session, shown, atEnd] = [current, { count: 0, at: null }, true];
    nearby.disconnect();
    near.clear();
    filled.clear();
    rows.replaceChildren();
  }
  const { events, at, draft, progress } = session;
  while (rows.childElementCount * BLOCK < events.length) {
    const block = h("div");
    block.dataset.first = rows.childElementCount * BLOCK + 1;
    block.style.height = `${BLOCK * GUESSED_ROW_HEIGHT}px`;
    rows.append(block);
    nearby.observe(block);
  }
  settle();
  redrawStale(session);
  const live = at === null ? [draft, progress.get("")] : [];
  fill($("#draft"), live, ([reply, line]) => [reply && draftRow(reply), line && progressRow(line)]);
  $("#empty").hidden = events.length > 0;
  if (at !== shown.at) {
    atEnd = at === null;
    rows.querySelectorAll(".row").forEach(mark);
    rows.querySelector(".raw")?.remove();
    if (at) {
      rowOf(at).lastChild.append(rawEvent(events[at - 1]));
      rowOf(at).scrollIntoView({ block: Math.abs(at - (shown.at ?? shown.count)) > BLOCK ? "center" : "nearest" });
    }
  }
  if (atEnd) toEnd();
  shown = { count: events.length, at, progress: new Map(progress), withheld: session.withheld.length };
}
