// The list of conversations. It is polled, as a browser allows a site few connections and each stream holds one.

import { address } from "./address.js";
import { get, pathOf } from "./api.js";
import { $, count, date, fill, h, pill, shortDate } from "./dom.js";

const PAGE = 500;
const ROWS = 100;
const LABEL = /^[\w.:/-]{1,64}=./;
const [search, filter, list] = [$("#search"), $("#filter"), $("#conversations")];
const workflowStates = new Set();
let found = [];
let rows = ROWS;
let pages = 1;
let open = null;
let latest = 0;
let hasMore = false;
let newestFirst = true;
let label = null;

async function getPage(after) {
  const query = new URLSearchParams({ limit: PAGE, after, newest_first: newestFirst, ...(label && { label }) });
  try {
    return await get(`conversations?${query}&${filter.value}`);
  } catch (error) {
    if (error.kind !== "ConfigurationError" || !newestFirst) throw error;
    newestFirst = false; // An application's own store may list only in order of id.
    return getPage(after);
  }
}

/** Fetch the list again, and return it with the most recently active first. */
export async function refreshList() {
  const [asked, infos] = [++latest, []];
  let next = "";
  for (let page = 0; page < pages && next !== null; page++) {
    const answer = await getPage(next);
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

const labelsOf = (info) => Object.entries(info.labels).map(([key, value]) => `${key}=${value}`);

function item(info) {
  const { id, parent, agent, state, failure, workflow_state, seq, updated } = info;
  const about = [id, failure, count(seq, "event"), date(updated), ...labelsOf(info)];
  const labels = labelsOf(info).map((words) => h("span.label", words));
  const link = h(
    parent ? "a.child" : "a",
    { href: address(id), title: about.filter(Boolean).join("\n"), ariaCurrent: id === open ? "page" : null },
    h("div", h("b", parent ? `↳ ${agent || id.slice(parent.length + 1)}` : id), h("time.quiet", shortDate(updated))),
    h("div", pill(failure ? "Failed" : state), h("span.quiet", parent ? `of ${parent}` : workflow_state)),
    labels.length && h("p", labels),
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
  const matches = found.filter((info) => [info.id, ...labelsOf(info)].join("\n").toLowerCase().includes(wanted));
  const shown = matches.slice(0, rows);
  const focused = list.contains(document.activeElement) && document.activeElement.href;
  fill(list, [shown, open], () => shown.map(item));
  if (focused) [...list.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
  $("#no-match").hidden = shown.length > 0;
  $("#more").hidden = !hasMore && shown.length === matches.length;
}

function load(pageCount, rowCount) {
  [pages, rows] = [pageCount, rowCount];
  refreshList().catch(() => {}); // The next poll reports it.
}

export function filterByState(state) {
  drawList(open, [state]);
  filter.value = `workflow_state=${encodeURIComponent(state)}`;
  load(1, ROWS);
}

filter.onchange = () => load(1, ROWS);
$("#more").onclick = () => load(list.childElementCount < rows ? pages + 1 : pages, rows + ROWS);
search.oninput = () => {
  const before = label;
  label = LABEL.test(search.value) ? search.value : null;
  drawList(open);
  if (label !== before) load(1, ROWS);
};
search.onkeydown = async ({ key }) => {
  if (key !== "Enter" || !search.value) return;
  const [id, nearest] = [search.value, list.querySelector("a")?.hash];
  const unknown = await get(`${pathOf(id)}/labels`).then(
    () => false,
    (error) => error.status === 404,
  );
  location.hash = (unknown && nearest) || address(id);
};
