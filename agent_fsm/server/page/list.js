// The list of conversations. It is polled, as a browser allows a site few connections and each stream holds one.

import { get, pathOf } from "./api.js";
import { $, count, duration, fill, h, pill } from "./dom.js";

const PAGE = 500;
const ROWS = 200;
const [search, filter, list] = [$("#search"), $("#filter"), $("#conversations")];
const workflowStates = new Set();
let found = [];
let pages = 1;
let open = null;
let latest = 0;
let hasMore = false;

/** Fetch the list again, and return it with the most recently active first. */
export async function refreshList() {
  const [asked, infos] = [++latest, []];
  let next = "";
  for (let page = 0; page < pages && next !== null; page++) {
    const answer = await get(`conversations?limit=${PAGE}&after=${encodeURIComponent(next)}&${filter.value}`);
    infos.push(...answer.conversations);
    next = answer.next;
  }
  if (asked === latest) {
    [found, hasMore] = [infos.sort((a, b) => b.updated - a.updated), next !== null];
    drawList(
      open,
      found.map((info) => info.workflow_state),
    );
  }
  return found;
}

function age(time) {
  const seconds = Date.now() / 1000 - time;
  return seconds < 60 ? "now" : duration(seconds).replace(/\.\d/, "");
}

function item({ id, state, workflow_state, seq, age }) {
  const link = h(
    "a",
    {
      href: `#${encodeURIComponent(id)}`,
      title: `${id}, ${count(seq, "event")}`,
      ariaCurrent: id === open ? "page" : null,
    },
    h("div", h("b", id), h("span.quiet", age)),
    h("div", pill(state), h("span.quiet", workflow_state)),
  );
  return h("li", link);
}

export function drawList(id, states = []) {
  open = id;
  for (const state of states) {
    if (!state || workflowStates.has(state)) continue;
    workflowStates.add(state);
    $("#workflow-states").append(h("option", { value: `workflow_state=${encodeURIComponent(state)}` }, state));
  }
  const wanted = search.value.toLowerCase();
  const matches = found.filter((info) => info.id.toLowerCase().includes(wanted));
  const shown = matches.slice(0, ROWS * pages).map((info) => ({ ...info, age: age(info.updated) }));
  const focused = list.contains(document.activeElement) && document.activeElement.href;
  fill(list, [shown, open], () => shown.map(item));
  if (focused) [...list.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
  $("#no-match").hidden = shown.length > 0;
  $("#more").hidden = !hasMore && shown.length === matches.length;
}

function load(count) {
  pages = count;
  refreshList().catch(() => {}); // The next poll shows that the server is away.
}

filter.onchange = () => load(1);
$("#more").onclick = () => load(pages + 1);
search.oninput = () => drawList(open);
search.onkeydown = async ({ key }) => {
  if (key !== "Enter" || !search.value) return;
  const [id, nearest] = [search.value, list.querySelector("a")?.hash];
  const unknown = await get(pathOf(id)).then(
    () => false,
    (error) => error.status === 404,
  );
  location.hash = (unknown && nearest) || encodeURIComponent(id);
};
