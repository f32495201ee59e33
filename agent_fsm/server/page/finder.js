// The bar over the timeline: search, a filter by kind, and the way from one failure to the next.

import { $, count, h } from "./dom.js";
import { KINDS } from "./kinds.js";
import { drawTimeline, narrowTimeline } from "./timeline.js";

const [search, kind] = [$("#find"), $("#kind")];
const texts = new WeakMap();
let session = null;
/** The test that a row must pass, or null for none. */
let filter = null;
let counted = null;

const strings = (value) => (value && typeof value === "object" ? Object.values(value).flatMap(strings) : String(value));

function textOf(event) {
  const { seq, time, ...content } = event;
  if (!texts.has(event)) texts.set(event, strings(content).join("\n").toLowerCase());
  return texts.get(event);
}

function narrow() {
  const [words, has] = [search.value.trim().toLowerCase(), KINDS[kind.value]?.has];
  filter = words || has ? (event) => (!has || has(event)) && (!words || textOf(event).includes(words)) : null;
  narrowTimeline(filter);
  drawTimeline(session);
  drawFinder(session);
}

function clear() {
  search.value = kind.value = "";
  narrow();
}

/** Go to the next or the previous event that passes a test, round the end if need be. */
function step(test, direction) {
  const found = session.events.filter(test);
  const after = found.find(({ seq }) => seq > session.seq) ?? found[0];
  const before = found.findLast(({ seq }) => seq < (session.at ?? Infinity)) ?? found.at(-1);
  const event = direction > 0 ? after : before;
  if (!event) return;
  session.scrub(event.seq);
  if (filter && !filter(event)) clear();
}

kind.append(...Object.keys(KINDS).map((name) => h("option", name)));
search.oninput = kind.onchange = narrow;
search.onkeydown = ({ key, shiftKey }) => {
  if (key === "Enter" && filter) step(filter, shiftKey ? -1 : 1);
};
$("#previous-failure").onclick = () => step(KINDS.Failures.has, -1);
$("#next-failure").onclick = () => step(KINDS.Failures.has, 1);

export function drawFinder(current) {
  const isAnother = session && session.id !== current.id;
  session = current;
  if (isAnother && filter) return clear();
  const { events } = session;
  if (counted?.last === events.at(-1) && counted?.filter === filter) return;
  counted = { last: events.at(-1), filter };
  const failures = events.filter(KINDS.Failures.has).length;
  $("#found").textContent = filter ? count(events.filter(filter).length, "event") : "";
  $("#failures").hidden = !failures;
  $("#failures span").textContent = count(failures, "failure");
}
