// The slider over the whole journal, with a tick for each event worth finding, and the notice that one is in the past.

import { $, date, number } from "./dom.js";
import { KINDS } from "./kinds.js";

const [slider, canvas] = [$("#position"), $("#track canvas")];
const THUMB = 12;
const TICKS = [{ tick: ["--edge", 0.2, 2], has: () => true }, ...Object.values(KINDS)];
let session = null;
let painted = null;

slider.oninput = () => session.scrub(slider.value === slider.max ? null : +slider.value);
new ResizeObserver(paintTicks).observe(canvas);

export function paintTicks() {
  const events = session?.events ?? [];
  const [context, scale] = [canvas.getContext("2d"), devicePixelRatio];
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  Object.assign(canvas, { width: width * scale, height: height * scale });
  context.scale(scale, scale);
  const step = (width - THUMB) / Math.max(1, events.length - 1);
  for (const { tick, has } of TICKS) {
    const [colour, size, breadth] = tick;
    canvas.style.color = `var(${colour})`;
    context.fillStyle = getComputedStyle(canvas).color;
    const places = new Set(events.filter(has).map((event) => Math.round(THUMB / 2 + (event.seq - 1) * step)));
    for (const x of places) context.fillRect(x - breadth / 2, (height * (1 - size)) / 2, breadth, height * size);
  }
  painted = events.at(-1);
}

export function drawScrubber(current) {
  session = current;
  const { events, seq, at } = session;
  if (painted !== events.at(-1)) paintTicks();
  Object.assign(slider, { min: Math.min(1, events.length), max: events.length, value: seq, disabled: !events.length });
  slider.ariaValueText = `Event ${seq} of ${events.length}: ${events[seq - 1]?.type ?? "none"}`;
  $("#place").textContent = `${number(seq)} / ${number(events.length)}`;
  $("#place").style.width = `${number(events.length).length * 2 + 2}ch`; // The track must hold still under a drag.
  $("#live").ariaPressed = at === null;
  document.body.classList.toggle("past", at !== null);
  const when = events[seq - 1] ? `, on ${date(events[seq - 1].time)}` : "";
  $("#past span").textContent = `Looking at the past: event ${number(seq)}${when}`;
  $("#fork").disabled = !events.length;
}
