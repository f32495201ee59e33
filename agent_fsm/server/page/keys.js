// Keyboard shortcuts.

import { $ } from "./dom.js";

export function bindKeys(currentSession) {
  const isMessage = (event) => event.type === "MessageAccepted";
  const KEYS = {
    ArrowLeft: (s) => s.scrub(s.seq - 1),
    ArrowRight: (s) => s.scrub(s.seq + 1),
    k: (s) => s.scrub(s.events.findLast((event) => event.seq < s.seq && isMessage(event))?.seq ?? 1),
    j: (s) => s.scrub(s.events.find((event) => event.seq > s.seq && isMessage(event))?.seq ?? null),
    p: () => $("#previous-failure").click(),
    n: () => $("#next-failure").click(),
    l: () => $("#live").click(),
    s: () => $("#find").focus(),
    f: () => $("#fork").checkVisibility() && $("#fork").click(),
    e: () => $("#every").click(),
    m: () => $("#message").focus(),
    "/": () => $("#search").focus(),
    "?": () => $("#help").click(),
  };
  document.onkeydown = (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
    if (target.matches("textarea, select, input:not([type=range], [type=checkbox])")) {
      if (key === "Escape") $("#timeline").focus();
    } else if (Object.hasOwn(KEYS, key) && !(target.matches(".stage") && key.startsWith("Arrow"))) {
      event.preventDefault();
      KEYS[key](currentSession());
    }
  };
  $("#help").onclick = () => $("#keys").showModal();
}
