// The slider over the whole journal, with a tick for each event worth finding.

import { $, number } from "./dom.js";

const [slider, canvas] = [$("#position"), $("#track canvas")];
const THUMB = 12;
// From least to most urgent, as a later tick covers an earlier one.
const TICKS = [
  ["--edge", 0.3, () => true],
  ["--tool", 0.6, (e) => e.type === "ToolFinished"],
  ["--accent", 0.6, (e) => e.type === "MessageAccepted"],
  ["--flow", 1, (e) => e.chart === "workflow"],
  ["--warn", 1, (e) => e.type === "ApprovalRequested"],
  ["--bad", 1, (e) => e.type === "ModelFailed" || e.status === "failed"],
];
let session = null;
let painted = null;

slider.oninput = () => session.scrub(slider.value === slider.max ? null : +slider.value);
$("#live").onclick = () => session.scrub(null);
new ResizeObserver(paintTicks).observe(canvas);

export function paintTicks() {
  const events = session?.events ?? [];
  const [context, scale] = [canvas.getContext("2d"), devicePixelRatio];
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  Object.assign(canvas, { width: width * scale, height: height * scale });
  context.scale(scale, scale);
  const step = (width - THUMB) / Math.max(1, events.length - 1);
  for (const [colour, size, matches] of TICKS) {
    canvas.style.color = `var(${colour})`;
    context.fillStyle = getComputedStyle(canvas).color;
    const places = new Set(events.filter(matches).map((event) => Math.round(THUMB / 2 + (event.seq - 1) * step)));
    for (const x of places) context.fillRect(x - 1, (height * (1 - size)) / 2, 2, height * size);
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
  $("#fork").disabled = !events.length;
}
