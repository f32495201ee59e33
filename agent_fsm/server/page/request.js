// What the model was given in one call, and what had changed since the call before.

import { get, pathOf } from "./api.js";
import { clipped, count, h, unmasked } from "./dom.js";
import { code, data, tree } from "./json.js";

const CALLS = ["ModelResponded", "ModelFailed", "HistorySummarised", "SummaryFailed"];
const LAST_MESSAGES = 20;
const SIGNS = { "+": "div.added", "-": "div.removed" };

const part = (title, ...content) => h("section", h("h3", title), ...content);

function change({ what, diff }) {
  const lines = diff.split("\n").map((line) => clipped(SIGNS[line[0]] ?? "div.quiet", unmasked(line), 400));
  return h("div", h("b", what), h("pre", lines));
}

function message({ role, name, text, tool_calls = [], files = [], images = [] }) {
  const extras = [
    ...tool_calls.map((call) => `calls ${call.name} ${call.arguments}`),
    ...files.map((file) => `+ ${file.name || file.media_type}`),
    ...images.map((url) => `+ ${url.slice(0, 200)}`),
  ];
  const who = h("b", role === "tool" ? `result of ${name}` : role);
  return h("div", who, code(text), extras.map(code));
}

function messages(all, size = LAST_MESSAGES) {
  const earlier = all.slice(0, -size);
  const more = earlier.length && h("button.plain.more", `Show more of the ${count(earlier.length, "earlier one")}`);
  if (more) more.onclick = () => more.replaceWith(...messages(earlier, size * 4));
  return [more, ...all.slice(-size).map(message)].filter(Boolean);
}

function parts({ model, request, changes }) {
  if (!request) return [h("p.quiet", "This call was stored by an earlier release, which did not keep requests.")];
  const schemas = [...request.tools, request.output].filter(Boolean);
  const schema = (each) => h("details", h("summary", each.name), tree(each));
  return [
    changes.length && part("Changed since the call before", changes.map(change)),
    part("Instructions", code(request.instructions) ?? h("p.quiet", "None")),
    part(count(request.tools.length, "tool") + (request.output ? " and an output type" : ""), schemas.map(schema)),
    part("Settings", data({ model, ...request.settings })),
    part(count(request.messages.length, "message"), messages(request.messages)),
  ].filter(Boolean);
}

export const requestPanel = {
  title: (event) => CALLS.includes(event.type) && "What the model was given",
  content(event, session) {
    const element = h("div.request");
    const load = () =>
      get(`${pathOf(session.id)}/request?at=${event.seq}`).then(
        (call) => element.replaceChildren(...parts(call)),
        (error) => element.replaceChildren(h("p", error.message, h("button.plain.more", { onclick: load }, "Retry"))),
      );
    element.append(h("p.quiet", "Loading…"));
    load();
    return element;
  },
};
