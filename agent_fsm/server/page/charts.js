// The side panel. The server draws each chart once, and this lights it for the moment being looked at.

import { $, clipped, date, fill, h, json } from "./dom.js";

// The only markup that the page takes in: the server's own drawing, in which names are already escaped.
const policy = window.trustedTypes?.createPolicy("chart", { createHTML: (svg) => svg });
const COUNT = / ?×\d+$/;
const pictures = {};

for (const section of document.querySelectorAll(".chart")) {
  section.querySelector("button").onclick = () =>
    document.fullscreenElement ? document.exitFullscreen() : section.requestFullscreen();
}

function load(name, chart) {
  const source = policy?.createHTML(chart.svg) ?? chart.svg;
  const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  const states = chart.states.map((_, index) => svg.querySelector(`#state-${index}`));
  const edges = chart.edges.map((_, index) => {
    const group = svg.querySelector(`#edge-${index}`);
    group.append(...(svg.querySelector(`#stem-${index}`)?.children ?? []));
    const label = [...group.querySelectorAll("text:not([font-style])")].at(-1);
    return { group, label, words: label.textContent.replace(COUNT, "") };
  });
  svg.querySelectorAll("[id]").forEach((element) => element.removeAttribute("id"));
  $(`#${name} div`).replaceChildren(svg);
  // The browser's font is not the one that the server measured, so labels are placed again.
  for (const node of states.filter((node) => node.matches(".node"))) {
    const { x, width } = node.firstElementChild.getBBox();
    node.querySelectorAll("text").forEach((line) => line.setAttribute("x", x + width / 2));
  }
  for (const { group } of edges) {
    const lines = [...group.querySelectorAll("text")];
    const left = Math.min(...lines.map((line) => line.getAttribute("x")));
    lines.forEach((line) => line.setAttribute("x", left));
  }
  const { width, height } = svg.viewBox.baseVal;
  $(`#${name}`).style.setProperty("--width", `${width}px`);
  $(`#${name}`).style.setProperty("--height", `${height}px`);
  return { source: chart.svg, states, edges };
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
  $(`#${name}`).dataset.state = chart.current;
  $(`#${name} h2 b`).textContent = chart.within.join(" › ");
  $(`#${name} div`).ariaLabel =
    `The ${name} chart, at ${chart.within.join(", ")}. Visited: ${[...visited].join(", ") || "none"}.`;
}

export function drawCharts(view) {
  drawChart("workflow", view.charts.workflow);
  drawChart("lifecycle", view.charts.lifecycle);
  const fields = Object.entries(view.workflow_data ?? {});
  $("#data").hidden = !view.charts.workflow;
  $("#data h2 b").textContent = view.deadline ? `${view.deadline.trigger} is due ${date(view.deadline.at)}` : "";
  fill($("#data dl"), fields, () =>
    fields.map(([name, value]) => h("div", h("dt", name), clipped("dd", json(value), 300))),
  );
}
