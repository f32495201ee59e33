// The list of events. They come in blocks, and only the blocks near the window hold any rows.

import { $, fill, h } from "./dom.js";
import { draftRow, news, progressRow, row } from "./rows.js";
import { selection } from "./selection.js";

const BLOCK = 50;
const GUESSED_ROW_HEIGHT = 28;

const [scroller, rows] = [$("#timeline"), $("#rows")];
const nearby = new IntersectionObserver(onCrossing, { root: scroller, rootMargin: "1000px 0px" });
const near = new Set();
const filled = new Set();
/** For each row, the news that it was drawn with. */
const drawnWith = new WeakMap();
let session = null;
let filter = null;
/** The events that pass the filter, among the first `shown.count`. */
let listed = [];
let shown = { count: 0, at: null };
let atEnd = true;
let top = 0;

/** The place in the list of the event being looked at or, if that is filtered out, of the last before it. */
const place = () =>
  Math.max(
    0,
    listed.findLastIndex(({ seq }) => seq <= session.seq),
  );
const blockAt = (index) => rows.children[Math.floor(index / BLOCK)];

function onCrossing(entries) {
  for (const { target, isIntersecting } of entries)
    near[isIntersecting && target.isConnected ? "add" : "delete"](target);
  // A block's height is a guess until it is filled. The rows that are in sight must not move when that changes.
  const frame = scroller.getBoundingClientRect();
  const boxes = [...filled].map((block) => [block, block.getBoundingClientRect()]);
  const [anchor, before] = boxes.find(([, box]) => box.bottom > frame.top && box.top < frame.bottom) ?? [];
  settle();
  const shift = anchor ? anchor.getBoundingClientRect().top - before.top : 0;
  if (atEnd) toEnd();
  else if (shift) scroller.scrollTop += shift;
}

/** Fill the blocks that are near the window or hold the event being looked at, and empty the rest. */
function settle() {
  const wanted = new Set([...near, blockAt(place())].filter(Boolean));
  const leaving = [...filled].filter((block) => !wanted.has(block)).map((block) => [block, block.offsetHeight]);
  for (const [block, height] of leaving) {
    block.style.height = `${height}px`;
    block.replaceChildren();
    filled.delete(block);
  }
  wanted.forEach(populate);
}

/** Draw the rows that a block lacks, and those that later events have changed. */
function populate(block) {
  const first = +block.dataset.first;
  listed.slice(first, first + BLOCK).forEach((event, index) => {
    const [old, latest] = [block.children[index], JSON.stringify(news(event, session))];
    if (old && drawnWith.get(old) === latest) return;
    const fresh = mark(row(event, session));
    drawnWith.set(fresh, latest);
    fresh.lastChild.append(...(old?.querySelectorAll(".selection") ?? []));
    if (old) old.replaceWith(fresh);
    else block.append(fresh);
  });
  block.style.height = "";
  filled.add(block);
}

function mark(element) {
  const seq = +element.dataset.seq;
  element.classList.toggle("later", seq > session.seq);
  element.classList.toggle("chosen", seq === session.at);
  return element;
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
  const isControl = !target.isConnected || target.closest("a, button, details, .selection");
  if (seq && !isControl && getSelection().isCollapsed) session.scrub(seq === session.at ? null : seq);
};

$("#every").onchange = ({ target }) => {
  rows.classList.toggle("every", target.checked);
  rows.querySelector(".chosen")?.scrollIntoView({ block: "center" });
};

$("#live").onclick = $("#past button").onclick = () => {
  session.scrub(null);
  atEnd = true;
  toEnd();
};

function empty() {
  [listed, shown, atEnd] = [[], { count: 0, at: null }, true];
  nearby.disconnect();
  near.clear();
  filled.clear();
  rows.replaceChildren();
}

/** List only the events that pass a test, or all for null. */
export function narrowTimeline(test) {
  filter = test;
  rows.classList.toggle("narrowed", Boolean(test));
  empty();
}

function choose(at) {
  atEnd = at === null;
  rows.querySelectorAll(".row").forEach(mark);
  rows.querySelector(".selection")?.remove();
  if (at === null || !listed.length) return;
  const [index, isFar] = [place(), !shown.at || Math.abs(at - shown.at) > BLOCK];
  const element = blockAt(index).children[index % BLOCK];
  if (listed[index].seq === at) element.lastChild.append(selection(listed[index], session));
  const [box, frame] = [element.getBoundingClientRect(), scroller.getBoundingClientRect()];
  const isInSight = box.bottom > frame.top && box.top < frame.bottom;
  element.scrollIntoView({ block: isFar && !isInSight ? "center" : "nearest" });
}

export function drawTimeline(current) {
  if (current !== session) empty();
  session = current;
  const { events, draft, progress } = session;
  for (const event of events.slice(shown.count)) if (!filter || filter(event)) listed.push(event);
  while (rows.childElementCount * BLOCK < listed.length) {
    const block = h("div");
    block.dataset.first = rows.childElementCount * BLOCK;
    block.style.height = `${BLOCK * GUESSED_ROW_HEIGHT}px`;
    rows.append(block);
    nearby.observe(block);
  }
  settle();
  const live = session.at === null && !filter ? [draft, progress.get("")] : [];
  fill($("#draft"), live, ([reply, line]) => [reply && draftRow(reply, session), line && progressRow(line)]);
  $("#empty").hidden = listed.length > 0;
  $("#empty").textContent = events.length ? "No event matches." : "No events yet. They appear here as they happen.";
  const at = session.at > events.length ? null : session.at;
  if (at !== shown.at) choose(at);
  if (atEnd) toEnd();
  shown = { count: events.length, at };
}
