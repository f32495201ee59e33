// The part of the URL that says what is being looked at: `#id`, `#id?at=12` for an event, or `#id?call=key`.

import { h } from "./dom.js";

let pending = null;

export function address(id, place = {}) {
  const query = new URLSearchParams(place).toString();
  return `#${encodeURIComponent(id)}${query && `?${query}`}`;
}

export const link = (id, words, place) => h("a", { href: address(id, place) }, words);

export function readAddress() {
  const [, name, query] = location.hash.match(/^#?(.*?)(?:\?((?:at|call)=[^?]*))?$/);
  const place = new URLSearchParams(query);
  // Unlike decodeURIComponent, this takes a stray "%" as it is.
  const id = new URLSearchParams(`id=${name.replace(/[+&]/g, encodeURIComponent)}`).get("id");
  return { id, at: /^[1-9]\d{0,14}$/.test(place.get("at")) ? +place.get("at") : null, call: place.get("call") };
}

/** A browser ignores a page that changes its URL too often, as a drag of the slider would. */
export function writeAddress(session) {
  const from = location.hash;
  clearTimeout(pending);
  pending = setTimeout(() => {
    if (location.hash !== from) return;
    history.replaceState(null, "", address(session.id, session.at ? { at: session.at } : {}));
  }, 60);
}
