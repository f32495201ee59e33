// The workflow across the whole store: where conversations go, wait, spend and fail.

import { get } from "./api.js";
import { showDrawing } from "./charts.js";
import { $, count, dollars, duration, h, number } from "./dom.js";
import { filterByState } from "./list.js";
import { Viewport } from "./viewport.js";

const PATIENCE_SECONDS = 600;
const dialog = $("#coverage");
const viewport = new Viewport($("#coverage .chart"));

function row({ name, visits, seconds, tokens, cost, failures, resting }) {
  const list = () => {
    filterByState(name);
    dialog.close();
  };
  return h(
    visits ? "tr" : "tr.quiet",
    h("th", { scope: "row" }, name),
    h("td", visits ? number(visits) : "never"),
    h("td", seconds && visits ? duration(seconds / visits) : ""),
    h("td", cost ? dollars(cost) : tokens ? count(tokens, "token") : ""),
    h("td.failures", failures ? number(failures) : ""),
    h("td", resting && h("button.plain.more", { onclick: list, title: "List them" }, number(resting))),
  );
}

export async function showCoverage() {
  const [status, chart, table] = ["[role=status]", ".chart", "table"].map((part) => dialog.querySelector(part));
  status.textContent = "Reading the store…";
  chart.hidden = table.hidden = true;
  dialog.showModal();
  try {
    const { conversations, stored, states, svg } = await get("coverage", PATIENCE_SECONDS);
    const share = conversations < stored ? `The newest ${number(conversations)} of ` : "";
    status.textContent = svg ? share + count(stored, "conversation") : "No conversation here has a workflow.";
    if (!svg) return;
    chart.hidden = table.hidden = false;
    table.tBodies[0].replaceChildren(...states.map(row));
    showDrawing(viewport, svg);
  } catch (error) {
    status.textContent = error.message;
  }
}
