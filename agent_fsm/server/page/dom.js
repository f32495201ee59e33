// Building elements and wording values. Text only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

/** `h("span.a.b", {title}, ...children)`. The properties are optional, and empty children are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function pill(state) {
  const element = h("span.pill", state);
  element.dataset.state = state;
  return element;
}

const drawn = new WeakMap();

/** Refill an element only if its data has changed, so that focus, selection and typing survive. */
export function fill(element, data, build) {
  const key = JSON.stringify(data);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  element.replaceChildren(...build(data).filter(Boolean));
}

/** Text, cut short with a button for the rest if it is long. */
export function clipped(name, text, limit = 1200) {
  if (text.length <= limit) return h(name, text);
  const more = h("button.plain.more", `Show all ${number(text.length)} characters`);
  const element = h(name, `${text.slice(0, limit)}… `, more);
  more.onclick = () => element.replaceChildren(text);
  return element;
}

/** Spell out the characters that hide or reorder others, as a person may approve what this shows. */
export const unmasked = (text) =>
  text.replace(/[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16)}`);

export const json = (value) => unmasked(JSON.stringify(value, null, 1).replace(/\n */g, " "));
export const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [size, unit] =
    [
      [86400, "d"],
      [3600, "h"],
      [60, "min"],
      [1, "s"],
    ].find(([size]) => seconds >= size) ?? [];
  return size ? `${+(seconds / size).toFixed(1)} ${unit}` : `${Math.round(seconds * 1000)} ms`;
}

export function size(bytes) {
  if (bytes < 1000) return count(bytes, "byte");
  return bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** To the cent from $1 up, and below that to three significant digits. */
export function dollars(amount) {
  const inCents = amount >= 1 || Number(amount.toPrecision(3)) === Number(amount.toFixed(2));
  const digits = inCents ? {} : { maximumSignificantDigits: 3 };
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

/** The counts, and their cost if it is known. */
export function tokens(usage) {
  if (usage?.input_tokens == null && usage?.output_tokens == null) return usage?.cost ? dollars(usage.cost) : "";
  const cost = usage.cost == null ? "" : ` · ${dollars(usage.cost)}`;
  return `${count(usage.input_tokens ?? 0, "token")} in, ${number(usage.output_tokens ?? 0)} out${cost}`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
export const clock = (time) => CLOCK.format(time * 1000);
export const date = (time) => DATE.format(time * 1000);

const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const RECENT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

/** With the time in place of the year, if that is this year. */
export function shortDate(time) {
  const then = new Date(time * 1000);
  return (then.getFullYear() === new Date().getFullYear() ? RECENT : DAY).format(then);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A function that runs `work` once before the next paint, however often it is called. */
export function perFrame(work) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      work();
    });
  };
}
