// Attachments: showing those in the timeline, and choosing those of the next message.

import { count, h, size, unmasked } from "./dom.js";
import { report } from "./problems.js";

const label = (name, ...about) => [h("b", unmasked(name)), h("span.quiet", about.join(" · "))];

function stored(file, session) {
  const name = file.name || file.hash.slice(0, 8);
  const link = h("a.file", { href: session.pathOfFile(file) }, label(name, file.media_type, size(file.size)));
  // A plain link or image could not send the token.
  link.onclick = (event) => {
    event.preventDefault();
    session.load(file).then((href) => h("a", { href, download: name }).click(), report);
  };
  if (file.media_type.startsWith("image/")) {
    const image = h("img", { alt: "", onerror: () => image.remove() });
    session.load(file).then((url) => (image.src = url), image.onerror);
    link.prepend(image);
  }
  return link;
}

/** What came with a message or a tool result. An image URL is only named: its host would learn who is looking. */
export function attachments({ files = [], images = [] }, session) {
  const remote = (url) => h("span.file", label("Image URL", unmasked(url.slice(0, 200))));
  const all = [...files.map((file) => stored(file, session)), ...images.map(remote)];
  return all.length && h("div.files", { role: "group", ariaLabel: count(all.length, "attachment") }, all);
}

export function chosen(file, remove) {
  const button = h("button.plain", { type: "button", ariaLabel: `Remove ${file.name}`, onclick: remove }, "×");
  return h("span.file", label(file.name, size(file.size)), button);
}

/** A chosen file as the messages route takes it. */
export const encoded = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ url: reader.result, name: file.name });
    reader.onerror = () => reject(new Error(`${file.name} can't be read. Remove it, and attach it again.`));
    reader.readAsDataURL(file);
  });
