// The banner. Each source of trouble has at most one problem, and takes it back when the cause has gone.

import { $ } from "./dom.js";

const problems = new Map();
const dismissed = new Set();

/** Pass null for no problem. A source that only the user's next action would try again is an "action". */
export function report(error, source = "action") {
  if (!error && problems.get(source)?.isOutage && problems.get("action")?.isOutage) problems.delete("action");
  if (error?.message !== problems.get(source)?.message || source === "action") dismissed.delete(source);
  if (error) problems.set(source, error);
  else problems.delete(source);
  const shown = [...problems].filter(([source]) => !dismissed.has(source)).map(([, problem]) => problem);
  const words = [...new Set(shown.map(({ message }) => message))].join("\n");
  if ($("#problem span").textContent !== words) $("#problem span").textContent = words;
  $("#problem").hidden = !shown.length;
  $("#problem").classList.toggle("mild", !shown.some((problem) => problem instanceof Error));
}

export const hasProblem = (source) => problems.has(source);

$("#problem button").onclick = () => {
  for (const source of problems.keys()) dismissed.add(source);
  report(null);
};
