// Acting on the open conversation: send, cancel, approve, deny, fire and fork.

import { parse, pathOf, post } from "./api.js";
import { ask, report } from "./dialogs.js";
import { $, fill, h, json, pause } from "./dom.js";
import { chosen, encoded } from "./files.js";

const BLANKS = { string: "", integer: 0, number: 0, boolean: false, array: [], object: {} };
const message = $("#message");
/** What has been typed or attached and not sent, for each conversation but the open one. */
const drafts = new Map();
let session = null;
let files = [];
/** A message that may or may not have arrived keeps its id, so that sending it again can't run it twice. */
let unsent = null;

export const randomId = () => crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

async function command(name, body, id = session.id) {
  report(null);
  try {
    return await post(`${pathOf(id)}/${name}`, body);
  } catch (error) {
    if (!error.outcome) throw error; // A turn that failed or was cancelled is already in the timeline.
  }
}

/** A button that waits for its request, which may last as long as the turn. */
function action(name, label, work) {
  const button = h(name, { type: "button" }, label);
  button.onclick = async ({ detail }) => {
    if (detail > 1) return; // The first click of a double may have moved another button under the pointer.
    button.disabled = true;
    await Promise.resolve().then(work).catch(report);
    button.disabled = false;
  };
  return button;
}

function setFiles(list) {
  files = list;
  message.required = !files.length;
  $("#chosen").replaceChildren(...files.map((file) => chosen(file, () => dropFiles([file]))));
}

function addFiles(list) {
  unsent = null;
  setFiles([...files, ...list]);
}

function dropFiles(list) {
  unsent = null;
  setFiles(files.filter((file) => !list.includes(file)));
}

$("#attach").onclick = () => $("#picker").click();
$("#picker").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = ""; // Otherwise choosing the same file again would be no change.
  message.focus();
};

$("#composer").onsubmit = async (event) => {
  event.preventDefault();
  const [to, text, attached] = [session.id, message.value, files];
  if (unsent?.to !== to || unsent.text !== text) unsent = { to, text, id: `inspector-${randomId()}${randomId()}` };
  try {
    const body = { text, message_id: unsent.id, wait: false };
    await command("messages", { ...body, files: await Promise.all(attached.map(encoded)) }, to);
    dropFiles(attached);
    if (session.id !== to) drafts.delete(to);
    else if (message.value.startsWith(text)) message.value = message.value.slice(text.length);
  } catch (error) {
    report(error);
  }
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
};

$("#cancel").onclick = () => command("cancel", { reason: "Cancelled in the inspector." }).catch(report);

$("#fork").onclick = () => {
  const at = session.seq;
  const question = {
    title: `Fork at event ${at}`,
    label: "Id of the copy. Unfinished work in it is cancelled.",
    action: "Fork",
  };
  ask({ ...question, value: `${session.id}-fork-${at}` }, async (id) => {
    await command("fork", { id, at });
    location.hash = encodeURIComponent(id);
  });
};

function approval({ id, name, arguments: given }) {
  const reason = h("input", { placeholder: "Reason, if you deny it", ariaLabel: "Reason for denial" });
  const deny = action("button", "Deny", () => command("deny", { id, reason: reason.value }));
  const approve = action("button.primary", "Approve", () => command("approve", { id }));
  const title = h("div.head", h("b", name), "is waiting for approval");
  return h("div.pending", title, h("pre", json(given)), h("div.choices", reason, deny, approve));
}

function move({ trigger, target, description, payload }) {
  const fire = (payload) => command("fire", { trigger, payload });
  const askForPayload = () => {
    const fields = Object.entries(payload.properties ?? {});
    const blank = Object.fromEntries(
      fields.map(([name, field]) => [name, field.default ?? BLANKS[field.type] ?? null]),
    );
    const question = { title: `Fire ${trigger}`, label: "Payload, as JSON", action: "Fire", type: "json" };
    ask({ ...question, value: JSON.stringify(blank, null, 2) }, async (text) => {
      // A refusal comes at once. The reply may take a whole turn, which the form should not cover.
      const firing = fire(parse(text));
      await Promise.race([firing, pause(1000)]);
      firing.catch(report);
    });
  };
  const button = action("button.move", [h("b", trigger), ` → ${target}`], payload ? askForPayload : fire);
  return Object.assign(button, { title: description });
}

export function drawControls(current) {
  if (session && session.id !== current.id) {
    drafts.set(session.id, { text: message.value, files });
    message.value = drafts.get(current.id)?.text ?? "";
    setFiles(drafts.get(current.id)?.files ?? []);
  }
  session = current;
  const view = session.latest ?? { state: "Ready", pending_approvals: [], legal_moves: [] };
  // The past can be forked, not acted on.
  $("#controls").inert = session.at !== null;
  $("#controls").hidden = Boolean(view.parent);
  $("#cancel").hidden = view.state === "Ready";
  fill($("#approvals"), [session.id, view.pending_approvals], ([, calls]) => calls.map(approval));
  const legal = [session.id, view.legal_moves.filter(({ by }) => by === "app"), view.legal_moves_error];
  fill($("#moves"), legal, ([, moves, error]) => [
    moves.length && h("span.quiet", "Fire"),
    ...moves.map(move),
    error && h("span.tag.bad", error.message),
  ]);
}
