// The side panel. The server draws each chart once, and this lights it for the moment being looked at.

import { $, date, fill, h } from "./dom.js";
import { data } from "./json.js";
import { Viewport } from "./viewport.js";

// The only markup that the page takes in: the server's own drawing, in which names are already escaped.
const policy = window.trustedTypes?.createPolicy("chart", { createHTML: (svg) => svg });
const COUNT = / ?×\d+$/;
const pictures = {};
const viewports = { workflow: new Viewport($("#workflow")), lifecycle: new Viewport($("#lifecycle")) };

/** Put one of the server's drawings in a viewport, and give its parts by their ids. */
export function showDrawing(viewport, source) {
  const svg = new DOMParser().parseFromString(policy?.createHTML(source) ?? source, "image/svg+xml").documentElement;
  const parts = new Map([...svg.querySelectorAll("[id]")].map((element) => [element.id, element]));
  for (const [id, element] of parts) {
    if (id.startsWith("stem-")) parts.get(id.replace("stem", "edge")).append(...element.children);
    element.removeAttribute("id");
  }
  viewport.show(svg);
  // The browser's font is not the one that the server measured, so labels are placed again.
  for (const node of svg.querySelectorAll(".node:has(text)")) {
    const { x, width } = node.firstElementChild.getBBox();
    node.querySelectorAll("text").forEach((line) => line.setAttribute("x", x + width / 2));
  }
  for (const edge of svg.querySelectorAll(".edge")) {
    const lines = [...edge.querySelectorAll("text")];
    const left = Math.min(...lines.map((line) => line.getAttribute("x")));
    lines.forEach((line) => line.setAttribute("x", left));
  }
  return parts;
}

function load(name, chart) {
  const parts = showDrawing(viewports[name], chart.svg);
  const edges = chart.edges.map((_, index) => {
    const group = parts.get(`edge-${index}`);
    const label = [...group.querySelectorAll("text:not([font-style])")].at(-1);
    return { group, label, words: label.textContent.replace(COUNT, "") };
  });
  return { source: chart.svg, states: chart.states.map((_, index) => parts.get(`state-${index}`)), edges };
}

function drawChart(name, chart) {
  $(`#${name}`).hidden = !chart;
  if (!chart) return;
  if (pictures[name]?.source !== chart.svg) pictures[name] = load(name, chart);
  const visited = new Set(chart.visited);
  pictures[name].states.forEach((node, index) => {
    const state = chart.states[index];
    const look = chart.within.includes(state) ? "current" : visited.has(state) ? "visited" : "";
    node.setAttribute("class", `${chart.parents.includes(state) ? "cluster" : "node"} ${look}`);
  });
  pictures[name].edges.forEach(({ group, label, words }, index) => {
    const { count } = chart.edges[index];
    group.setAttribute("class", `edge ${count ? "taken" : ""} ${index === chart.last ? "last" : ""}`);
    label.textContent = count ? `${words} ×${count}` : words;
  });
  viewports[name].follow(pictures[name].states[chart.states.indexOf(chart.current)]);
  $(`#${name}`).dataset.state = chart.current;
  $(`#${name} h2 b`).textContent = chart.within.join(" › ");
  $(`#${name} .stage`).ariaLabel =
    `The ${name} chart, at ${chart.within.join(", ")}. Visited: ${[...visited].join(", ") || "none"}.`;
}

export function drawCharts(view) {
  drawChart("workflow", view.charts.workflow);
  drawChart("lifecycle", view.charts.lifecycle);
  const fields = Object.entries(view.workflow_data ?? {});
  $("#data").hidden = !fields.length && !view.deadline;
  $("#data h2 b").textContent = view.deadline ? `${view.deadline.trigger} is due ${date(view.deadline.at)}` : "";
  fill($("#data dl"), fields, () => fields.map(([name, value]) => h("div", h("dt", name), h("dd", data(value)))));
}
