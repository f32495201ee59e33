// Acting on the open conversation: approve, deny, fire, go on, cancel and fork.

import { address, link } from "./address.js";
import { command, submit } from "./commands.js";
import { ask, line } from "./dialogs.js";
import { $, fill, h, json } from "./dom.js";
import { form } from "./forms.js";
import { report } from "./problems.js";

const WAYS_ON = {
  start: { why: "The workflow has not started.", label: "Start", route: "start" },
  redo: { why: "Work was cut off, and may have taken effect.", label: "Redo it", route: "start", body: { redo: true } },
  regenerate: { why: "The last turn failed.", label: "Try again", route: "regenerate" },
};
const NOT_LOADED = { pending_approvals: [], legal_moves: [], controls: {} };
/** Each waiting call's card. It holds what has been typed, so it is made only once. */
const cards = new Map();
let session = null;

/** Make a button do one piece of work at a time. */
function acts(button, work) {
  button.onclick = async ({ detail }) => {
    if (detail > 1) return; // By the second click of a double, the button may stand for something else.
    button.disabled = true;
    await Promise.resolve().then(work).catch(report);
    button.disabled = false;
  };
  return button;
}

acts($("#cancel"), () => {
  const { current_message } = session.latest.controls;
  return command(session, "cancel", { message_id: current_message, reason: "Cancelled in the inspector." });
});

$("#fork").onclick = () => {
  const [original, at] = [session, session.seq];
  const field = line("Id of the copy. Unfinished work in it is cancelled.", `${original.id}-fork-${at}`);
  ask({ title: `Fork at event ${at}`, action: "Fork", field }, async (id) => {
    await command(original, "fork", { id, at });
    location.hash = address(id);
  });
};

function approval({ id, name, arguments: given }, schema) {
  const decide = (route, body) => command(session, route, { id, wait: false, ...body });
  const [shown, edit] = [h("div", h("pre", json(given))), h("button.plain", "Edit arguments")];
  let fields = null;
  edit.onclick = () => {
    fields = fields ? null : form(schema, given);
    shown.replaceChildren(fields?.element ?? h("pre", json(given)));
    edit.textContent = fields ? "Undo edits" : "Edit arguments";
  };
  const reason = h("input", { placeholder: "Reason, if you deny it", ariaLabel: "Reason for denial" });
  const deny = acts(h("button", "Deny"), () => decide("deny", { reason: reason.value }));
  const approve = acts(h("button.primary", "Approve"), () => {
    const edited = fields?.read() ?? given;
    return decide("approve", json(edited) === json(given) ? {} : { arguments: edited });
  });
  const title = h("div.head", h("b", name), "is waiting for approval", edit);
  return h("div.pending", title, shown, h("div.choices", reason, deny, approve));
}

/** Cards that stay are not touched, as moving one would take the focus from it. */
function drawApprovals({ pending_approvals, controls }) {
  const wanted = pending_approvals.map((call) => {
    const key = json([session.id, call]);
    if (!cards.has(key)) cards.set(key, approval(call, controls.schemas[call.id]));
    return cards.get(key);
  });
  for (const card of [...$("#approvals").children]) if (!wanted.includes(card)) card.remove();
  $("#approvals").append(...wanted.filter((card) => !card.isConnected));
}

function move({ trigger, target, description, payload: schema }) {
  const button = h("button.move", { title: description }, h("b", trigger), ` → ${target}`);
  return acts(button, () => {
    const to = session;
    const fire = (payload) => submit(to, "fire", { trigger, payload });
    return schema ? ask({ title: `Fire ${trigger}`, action: "Fire", field: form(schema) }, fire) : fire();
  });
}

const wayOn = ({ why, label, route, body }) => [
  h("span.quiet", why),
  acts(h("button", label), () => submit(session, route, body)),
];

export function drawControls(current) {
  session = current;
  const view = session.latest ?? NOT_LOADED;
  const { refusal, current_message, way_on } = view.controls;
  // The past can be forked, not acted on.
  $("#controls").inert = session.at !== null;
  $("#controls").hidden = Boolean(view.parent || refusal);
  $("#cancel").hidden = !current_message;
  fill($("#owner"), [session.id, view.parent, refusal], ([id, parent]) => {
    if (!parent) return [refusal];
    return ["This is a child of ", link(parent, parent, { call: id.slice(parent.length + 1) }), ", which drives it."];
  });
  drawApprovals(view);
  fill($("#way-on"), [session.id, way_on], () => (way_on ? wayOn(WAYS_ON[way_on]) : []));
  const legal = [session.id, view.legal_moves.filter(({ by }) => by === "app"), view.legal_moves_error];
  fill($("#moves"), legal, ([, moves, error]) => [
    moves.length && h("span.quiet", "Fire"),
    ...moves.map(move),
    error && h("span.tag.bad", error.message),
  ]);
}
