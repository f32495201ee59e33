// Writing messages. One leaves the field at once, and waits in its conversation's outbox until the server has it.

import { submit } from "./commands.js";
import { $, h } from "./dom.js";
import { chosen, encoded } from "./files.js";
import { report } from "./problems.js";

const field = $("#message");
/** By conversation: `{text, files, outbox, sending}`. An entry of the outbox is "sending" or "held". */
const drafts = new Map();
let session = null;
let draft = null;

function draw() {
  if (field.value !== draft.text) field.value = draft.text;
  field.required = !draft.files.length;
  const drop = (file) => change({ files: draft.files.filter((other) => other !== file) });
  $("#chosen").replaceChildren(...draft.files.map((file) => chosen(file, () => drop(file))));
  $("#outbox").replaceChildren(...draft.outbox.map(waiting));
}

function change(changes) {
  Object.assign(draft, changes);
  draw();
}

function waiting(entry) {
  const words = h("span.words", entry.text || entry.files.map((file) => file.name).join(", "));
  if (entry.state === "sending") return h("div", h("span.tag.busy", "sending"), words);
  const remove = () => change({ outbox: draft.outbox.filter((other) => other !== entry) });
  const again = h("button.plain", { onclick: () => send(entry) }, "Send again");
  return h("div", h("span.tag.bad", "not sent"), words, again, h("button.plain", { onclick: remove }, "Remove"));
}

function send(entry) {
  const [to, from] = [session, draft];
  entry.state = "sending";
  from.sending = from.sending.then(() => entry.state === "sending" && deliver(to, from, entry)).then(draw);
  draw();
}

async function deliver(to, from, entry) {
  try {
    await submit(to, "messages", { text: entry.text, files: await Promise.all(entry.files.map(encoded)) });
    from.outbox = from.outbox.filter((other) => other !== entry);
  } catch (error) {
    report(error);
    // Those behind it must not overtake it.
    for (const other of from.outbox) other.state = "held";
    const hasRoom = from.outbox.length === 1 && !from.text && !from.files.length;
    if (hasRoom) Object.assign(from, { text: entry.text, files: entry.files, outbox: [] });
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const entry = { text: draft.text, files: draft.files };
  Object.assign(draft, { text: "", files: [], outbox: [...draft.outbox, entry] });
  send(entry);
};

field.oninput = () => (draft.text = field.value);
field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  field.form.requestSubmit();
};

$("#attach").onclick = () => $("#picker").click();
$("#picker").onchange = ({ target }) => {
  change({ files: [...draft.files, ...target.files] });
  target.value = ""; // Otherwise choosing the same file again would be no change.
  field.focus();
};

export function drawComposer(current) {
  session = current;
  if (!drafts.has(session.id)) drafts.set(session.id, { text: "", files: [], outbox: [], sending: Promise.resolve() });
  draft = drafts.get(session.id);
  draw();
}
