// What is shown under the row of the event being looked at.

import { h } from "./dom.js";
import { tree } from "./json.js";
import { requestPanel } from "./request.js";

/** Each is `{title, content}`, both functions of the event and the session. One with no title is left out. */
const PANELS = [requestPanel, { title: (event) => `Event ${event.seq} as JSON`, content: (event) => tree(event) }];

/** A panel's content is made when it is first unfolded. */
function panel({ title, content }, event, session) {
  const words = title(event, session);
  if (!words) return null;
  const element = h("details", h("summary", words));
  element.addEventListener("toggle", () => element.append(content(event, session)), { once: true });
  return element;
}

export function selection(event, session) {
  const panels = PANELS.map((each) => panel(each, event, session));
  return h("div.selection", panels);
}
