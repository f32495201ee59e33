// Showing JSON. A large value is a tree that is built as it is unfolded, and can be copied whole.

import { parse } from "./api.js";
import { clipped, count, h, isObject, json, number, unmasked } from "./dom.js";

const LARGE = 200;
const ONE_LINE = 70;
const FIRST_ENTRIES = 12;

const hasParts = (value) => Array.isArray(value) || isObject(value);

function copyButton(text) {
  const button = h("button.plain.copy", "Copy");
  button.onclick = () => {
    // Unlike navigator.clipboard, this also works on a page that is served over plain HTTP.
    const write = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", write);
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", write);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

function list(entries, size) {
  const rest = entries.slice(size);
  const more = rest.length && h("button.plain.more", `Show more of the other ${number(rest.length)}`);
  if (more) more.onclick = () => more.replaceWith(...list(rest, size * 4));
  return [...entries.slice(0, size).map(([name, value]) => node(`${unmasked(name)}: `, value)), more].filter(Boolean);
}

function node(name, value, open = false) {
  const [key, text] = [h("span.quiet", name), json(value)];
  if (!hasParts(value) || text.length <= ONE_LINE) return h("div", key, clipped("span", text, 300));
  const entries = Object.entries(value);
  const size = Array.isArray(value) ? `[${count(entries.length, "item")}]` : `{${count(entries.length, "field")}}`;
  const [summary, body] = [h("summary", key, size, h("span.preview", text.slice(0, 120))), h("div")];
  const unfold = () => body.hasChildNodes() || body.append(...list(entries, FIRST_ENTRIES));
  if (open) unfold();
  return h("details", { open, ontoggle: unfold }, summary, body);
}

/** `source` gives the text to copy. */
export function tree(value, source = () => JSON.stringify(value, null, 2)) {
  return h("div.json", copyButton(source), node("", value, true));
}

export const data = (value) => (json(value).length > LARGE ? tree(value) : h("pre", json(value)));

/** Text that may be JSON, such as a tool's result. */
export function code(text) {
  if (!text) return null;
  try {
    if (text.length > LARGE && /^\s*[[{]/.test(text)) return tree(parse(text), () => text);
  } catch {
    // It only began like JSON.
  }
  return clipped("pre", unmasked(text));
}
