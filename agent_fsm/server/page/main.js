// Starts the page, and redraws its parts when the open conversation changes.

import { address, readAddress } from "./address.js";
import { get, setToken } from "./api.js";
import { drawCharts } from "./charts.js";
import { randomId } from "./commands.js";
import { drawComposer } from "./composer.js";
import { drawControls } from "./controls.js";
import { showCoverage } from "./coverage.js";
import { ask, line } from "./dialogs.js";
import { $, number, pause, perFrame, tokens } from "./dom.js";
import { drawFinder } from "./finder.js";
import { bindKeys } from "./keys.js";
import { drawList, refreshList } from "./list.js";
import { hasProblem, report } from "./problems.js";
import { drawScrubber, paintTicks } from "./scrubber.js";
import { Session } from "./session.js";
import { drawTimeline } from "./timeline.js";

const POLL_MS = 1500;
const PATIENCE_SECONDS = 10;
const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let session = null;
let drawnView = null;
/** How the last poll went: "Connected", "Read-only", "Reconnecting" or "Signed out". */
let contact = "";

function drawConnection() {
  const words = hasProblem("stream") && contact !== "Signed out" ? "Reconnecting" : contact;
  if ($("#connection").textContent !== words) $("#connection").textContent = words;
  $("#connection").dataset.state = ["Connected", "Read-only"].includes(words) ? "Ready" : "Error";
  $("#sign-in").hidden = contact !== "Signed out";
}

const draw = perFrame(() => {
  const { view, seq } = session;
  drawControls(session);
  drawTimeline(session);
  drawFinder(session);
  drawScrubber(session);
  drawConnection();
  $("aside").ariaBusy = session.isViewStale;
  $("#stale").textContent = `Waiting for the charts and data of event ${number(seq)}`;
  if (view === drawnView) return;
  drawnView = view;
  $("#state").textContent = $("#state").dataset.state = view?.state ?? "";
  const facts = view ? [view.queue_size && `${number(view.queue_size)} queued`, tokens(view.usage)] : [];
  $("#summary").textContent = facts.filter(Boolean).join(" · ");
  if (!view) return;
  drawCharts(view);
  drawList(session.id, view.charts.workflow?.states);
});

function open(id) {
  session?.close();
  session = new Session(id, { onChange: draw, onLost: () => open(id).scrub(null) });
  $("#title").textContent = $("#title").title = id;
  document.title = `${id} · agent_fsm`;
  drawComposer(session);
  drawList(id);
  return session;
}

function followAddress() {
  const { id, ...place } = readAddress();
  if (!id) return location.replace(address(session.id));
  (id === session?.id ? session : open(id)).go(place);
}

/** Refresh the list, and start the page if this is the first answer. */
async function refresh() {
  const { read_only } = await get("health", PATIENCE_SECONDS);
  const [newest] = await refreshList();
  if (!session) {
    if (!readAddress().id) history.replaceState(null, "", address(newest?.id ?? "main"));
    onhashchange = followAddress;
    followAddress();
    bindKeys(() => session);
  }
  // The controls appear with the first drawing, which gives them their conversation.
  requestAnimationFrame(() => document.body.classList.toggle("writable", !read_only));
  contact = read_only ? "Read-only" : "Connected";
  report(null, "list");
  drawConnection();
}

async function poll() {
  for (; ; await pause(POLL_MS)) {
    if (document.hidden && session) continue;
    if (contact === "Signed out" && $("#ask").open) continue;
    await refresh().catch((error) => {
      if (error.status === 401 && contact !== "Signed out") signIn();
      contact = error.status === 401 ? "Signed out" : "Reconnecting";
      if (session || error.status !== 401) report(error, "list");
      drawConnection();
    });
  }
}

/** The page stays as it is, with all that has been typed in it. */
function signIn() {
  const field = line("This server needs its bearer token. It is kept until you close the tab.", "", "password");
  ask({ title: "Token", action: "Continue", field }, (token) => {
    setToken(token);
    return refresh();
  });
}

function setTheme(theme) {
  if (theme) localStorage.setItem("theme", (root.dataset.theme = theme));
  paintTicks();
}

$("#show-coverage").onclick = showCoverage;
$("#sign-in").onclick = signIn;
$("#new").onclick = () => {
  const question = { title: "New conversation", action: "Open", field: line("Id", `chat-${randomId()}`) };
  ask(question, (id) => (location.hash = address(id)));
};
$("#theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches;
  setTheme(isDark ? "light" : "dark");
};
systemIsDark.onchange = paintTicks;
setTheme(localStorage.getItem("theme"));
poll();
