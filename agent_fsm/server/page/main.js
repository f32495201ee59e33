// Starts the page, and redraws its parts when the open conversation changes.

import { get, setToken } from "./api.js";
import { drawCharts } from "./charts.js";
import { drawControls, randomId } from "./controls.js";
import { ask, report } from "./dialogs.js";
import { $, number, perFrame, tokens } from "./dom.js";
import { bindKeys } from "./keys.js";
import { drawList, refreshList } from "./list.js";
import { drawScrubber, paintTicks } from "./scrubber.js";
import { Session } from "./session.js";
import { drawTimeline } from "./timeline.js";

const POLL_MS = 1500;
const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let session = null;
let drawnView = null;

const draw = perFrame(() => {
  const { view } = session;
  drawControls(session);
  drawTimeline(session);
  drawScrubber(session);
  $("aside").ariaBusy = !view;
  if (view === drawnView) return;
  drawnView = view;
  $("#state").textContent = $("#state").dataset.state = view?.state ?? "";
  const facts = view ? [view.queue_size && `${number(view.queue_size)} queued`, tokens(view.usage)] : [];
  $("#summary").textContent = facts.filter(Boolean).join(" · ");
  if (!view) return;
  drawCharts(view);
  drawList(session.id, view.charts.workflow?.states);
});

function open() {
  const id = new URLSearchParams(`id=${location.hash.slice(1).replace(/[+&]/g, encodeURIComponent)}`).get("id");
  if (!id) return location.replace(`#${encodeURIComponent(session.id)}`);
  session?.close();
  session = new Session(id, { onChange: draw, onError: report, onLost: open });
  $("#title").textContent = $("#title").title = id;
  document.title = `${id} · agent_fsm`;
  report(null);
  drawList(id);
  draw();
}

async function poll(role) {
  const [connection, error] = [
    $("#connection"),
    document.hidden
      ? null
      : await refreshList().then(
          () => null,
          (e) => e,
        ),
  ];
  if (error?.status === 401) return location.reload();
  connection.textContent = error ? "Reconnecting" : role;
  connection.dataset.state = error ? "Error" : "Ready";
  setTimeout(poll, POLL_MS, role);
}

async function start() {
  const { read_only } = await get("health");
  const [newest] = await refreshList();
  if (!location.hash) history.replaceState(null, "", `#${encodeURIComponent(newest?.id ?? "main")}`);
  onhashchange = open;
  open();
  // The controls appear with the first drawing, which gives them their conversation.
  requestAnimationFrame(() => document.body.classList.toggle("writable", !read_only));
  bindKeys(() => session);
  poll(read_only ? "Read-only" : "Connected");
}

function signIn() {
  const label = "This server needs its bearer token. It is kept until you close the tab.";
  ask({ title: "Token", label, action: "Continue", type: "password" }, (token) => {
    setToken(token);
    return start();
  });
}

function setTheme(theme) {
  if (theme) localStorage.setItem("theme", (root.dataset.theme = theme));
  paintTicks();
}

$("#new").onclick = () => {
  const question = { title: "New conversation", label: "Id", action: "Open", value: `chat-${randomId()}` };
  ask(question, (id) => (location.hash = encodeURIComponent(id)));
};
$("#theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches;
  setTheme(isDark ? "light" : "dark");
};
systemIsDark.onchange = paintTicks;
setTheme(localStorage.getItem("theme"));
start().catch((error) => (error.status === 401 ? signIn() : report(error)));
