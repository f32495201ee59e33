// What the timeline shows for each kind of event.

import { link } from "./address.js";
import { clipped, clock, count, date, duration, h, json, tokens, unmasked } from "./dom.js";
import { attachments } from "./files.js";
import { code, data } from "./json.js";
import { callId } from "./session.js";

const facts = (...parts) => h("span.facts", parts.filter(Boolean).join(" · "));
const head = (title, ...rest) => h("div.head", h("b", title), ...rest);
const text = (value) => value && clipped("div.text", value, 4000);
const failure = (error) => error && [text(`${error.kind}: ${error.message}`), code(error.partial_text)];
const reasoning = (value) => value && h("details", h("summary", "Reasoning"), text(value));
const source = ({ title, url, quote }) => [title, url, quote].filter(Boolean).join(" · ");
const sources = (cited) => cited?.length && h("details", h("summary", "Sources"), text(cited.map(source).join("\n")));
const tag = (name, words) => h(`span.tag.${name}`, words);
const withheld = (isSo) => isSo && tag("bad", "withheld");
const progress = (line) => line && h("div.progress", unmasked(line.slice(0, 500)));
const move = (e) => [h("span.node", e.source), h("span.arrow", e.trigger), h("span.node.target", e.target)];
const branchLink = (e, session) => link(`${session.id}/${e.key}`, `Branch ${e.index + 1}`);
const note = (...words) => ["note", h("div.head", ...words)];

function childLink(e, session) {
  const id = `${session.id}/${callId(e)}`;
  return session.children.has(id) && link(id, "Open its conversation");
}

/** "queued" or "withdrawn", for a message that no turn has taken. */
function standing(e, session) {
  const { TurnStarted, MessageJoined, TurnEnded } = session.messages.get(e.message_id);
  if (TurnStarted || MessageJoined || TurnEnded?.status === "answered") return null;
  if (TurnEnded) return TurnEnded.status === "cancelled" ? "withdrawn" : null;
  return "queued";
}

/** A link to the message whose turn it is. */
function inReplyTo({ message_id }, session) {
  const asked = session.messages.get(message_id)?.MessageAccepted;
  const words = asked?.text || asked?.move?.trigger;
  if (!words) return null;
  return h("span.reply", link(session.id, `to “${words.slice(0, 80)}”`, { at: asked.seq }));
}

/** All that a row shows and that can change after its event. When this does, the row is drawn again. */
export function news(e, session) {
  if (e.type === "MessageAccepted") return [standing(e, session), session.withheld.includes(e.message_id)];
  const id = callId(e);
  if (!id) return null;
  const { ToolFinished, BranchFinished } = session.calls.get(id);
  return [!(ToolFinished ?? BranchFinished), session.progress.get(id), session.children.has(`${session.id}/${id}`)];
}

const startOfHistory = (e) => `the first ${e.first ? count(e.first, "message") : count(e.exchanges, "exchange")}`;

/** What a trim takes out of view, in words. */
function leftOut(e) {
  const omitted = e.omitted && `some or all of ${count(e.omitted.length, "message")}`;
  const parts = [(e.first || e.exchanges) && startOfHistory(e), e.results && "old tool results", omitted];
  return [...parts, e.summary && "the summary"].filter(Boolean).join(" and ") || "any change";
}

/** One operation of a data patch, in words. */
function dataChange([operation, path, value]) {
  const place = path.join(".") || "data";
  const run = ([start, removed, items]) => `${place}[${start}:${start + removed}] = ${json(items)}`;
  if (operation === "set") return `${place} = ${json(value)}`;
  if (operation === "splice") return value.map(run).join(", ");
  const done = { delete: "deleted", order: "reordered", renew: "replaced" }[operation];
  return `${place} ${done ?? `+= ${json(value)}`}`;
}

/** The kind of row, which is its CSS classes, then its content. A "minor" row shows only when it is asked for. */
const ROWS = {
  MessageAccepted(e, _, session) {
    const place = standing(e, session) && tag("waiting", standing(e, session));
    if (e.move) {
      const who = e.move.visit == null ? "Application" : "Deadline";
      return ["workflow", head(who, "fires", h("code", e.move.trigger), place), e.move.payload && data(e.move.payload)];
    }
    if (e.regenerate) return ["retry", head("Asked to regenerate", place)];
    if (e.role === "assistant") return ["agent", head("Agent", place, facts("added")), text(e.text)];
    if (e.overrides?.redo) return ["workflow", head("Application", "redoes what was cut off", place)];
    if (e.text == null) return ["workflow", head("Application", "starts the workflow", place)];
    const about = facts(e.role && "added", e.when_busy, e.metadata && json(e.metadata));
    const title = head("User", place, withheld(session.withheld.includes(e.message_id)), about);
    return ["user", title, text(e.text), attachments(e, session)];
  },
  Rewound: (e) => ["retry", head("Went back", e.forced && tag("bad", "forced"), "to before", h("code", e.message_id))],
  RequestStopped: () => ["note", h("div.head", "A hook stopped the request, so what was new in it is withheld")],
  MessageChecked: () => ["note minor", h("div.head", "The hooks passed the message")],
  ModelResponded(e, _, session) {
    const { message, model, seconds, usage } = e;
    const about = facts(model, duration(seconds), tokens(usage));
    const cut = withheld(message.withheld) || (message.interrupted && tag("bad", "unfinished"));
    const calls = message.tool_calls.map((call) => h("code", { title: call.arguments.slice(0, 500) }, call.name));
    const title = head("Agent", cut, calls.length ? "calls" : inReplyTo(e, session), calls, about);
    const content = [reasoning(message.reasoning), text(message.text), sources(message.citations)];
    return [message.withheld ? "failure" : "agent", title, ...content];
  },
  ModelFailed(e) {
    const retry = e.retry_in != null && `retry in ${duration(e.retry_in)}`;
    const outage = e.give_up_at && `waits for up to ${duration(e.give_up_at - e.time)}`;
    const next = e.fallback ? `falls back to ${e.fallback}` : outage || retry;
    const title = head("Model call failed", facts(e.model, `call ${e.attempt} of the turn`, next, tokens(e.usage)));
    return [next ? "retry" : "failure", title, failure(e.error)];
  },
  ToolStarted(e, call, session) {
    const title = head(e.name, !call.ToolFinished && tag("busy", "running"), childLink(e, session));
    const card = h("div.card", code(e.arguments));
    return [call.ToolFinished ? "tool minor" : "tool", title, card, progress(session.progress.get(e.call_id))];
  },
  ToolFinished(e, call, session) {
    const { result, seconds, usage } = e;
    const about = facts(seconds != null && duration(seconds), tokens(usage));
    const tags = [result.is_error && tag("bad", "error"), withheld(result.withheld)];
    const title = head(result.name, tags, childLink(e, session), about);
    const card = h("div.card", code((call.ToolStarted ?? call.asked)?.arguments), code(result.text || "(empty)"));
    return ["tool", title, card, attachments(result, session)];
  },
  ToolFinishedLate({ result }, _, session) {
    return ["retry", head(result.name, "finished late"), code(result.text), attachments(result, session)];
  },
  ApprovalRequested: ({ approval }) => ["approval", head(approval.name, "needs approval"), data(approval.arguments)],
  ApprovalDecided(e, call) {
    const title = head(e.approved ? "Approved" : "Denied", h("code", call.ApprovalRequested?.approval.name));
    return [e.approved ? "approved" : "failure", title, text(e.reason), e.arguments && data(e.arguments)];
  },
  StateChanged(e) {
    if (e.chart !== "workflow") return ["note minor", h("div.head", move(e))];
    const crossed = facts(e.left && `leaves ${e.left.join(", ")}`, e.entered && `enters ${e.entered.join(", ")}`);
    return ["workflow", h("div.head", move(e), crossed), failure(e.error)];
  },
  TurnEnded(e, _, session) {
    if (!e.error) return ["note minor", h("div.head", `Turn ${e.status}`)];
    return ["failure", head(`Turn ${e.status}`, inReplyTo(e, session)), failure(e.error)];
  },
  BranchesStarted(e) {
    const tasks = e.tasks.map((task, index) => `${index + 1}. ${task.text.slice(0, 200)}`);
    return ["workflow", head(`${count(e.tasks.length, "task")} side by side`), code(tasks.join("\n"))];
  },
  BranchStarted(e, call, session) {
    const title = head(branchLink(e, session), !call.BranchFinished && tag("busy", "started"));
    return [call.BranchFinished ? "tool minor" : "tool", title, progress(session.progress.get(e.key))];
  },
  BranchFinished(e, _, session) {
    const title = head(branchLink(e, session), e.status !== "answered" && tag("bad", e.status), facts(tokens(e.usage)));
    const output = typeof e.output === "string" ? code(e.output) : e.output != null && data(e.output);
    return ["tool", title, failure(e.error), output];
  },
  KeyUsed: (e) => ["note minor", h("div.head", h("code", e.name), "used its idempotency key")],
  ApprovalsWithdrawn: () => note("A child's deadline passed, so the calls are no longer waiting"),
  UsageAdded: (e) => note("Also used", facts(tokens(e.usage))),
  TimerSet: (e) => ["note minor", h("div.head", e.at ? `The timer is set for ${date(e.at)}` : "The timer is off")],
  ChildProgressed: () => ["note minor", h("div.head", "A child made progress after a crash")],
  ActionStarted: (e) => note("Runs", h("code", e.action), `of ${e.state}`),
  ActionFinished(e, _, session) {
    if (e.error) return ["failure", head(`${e.action} failed`), failure(e.error)];
    if (e.text == null) return ["note minor", h("div.head", h("code", e.action), "finished")];
    return ["agent", head("Agent", inReplyTo(e, session), facts("code")), text(e.text)];
  },
  DataChanged(e) {
    return note("Data", clipped("code", e.patch.map(dataChange).join(", "), 300));
  },
  ModelPrompted: (e) => ["workflow", head(e.correction ? "Answer sent back" : "Prompt"), text(e.text)],
  WorkflowStarted: (e) => ["note minor", h("div.head", "Workflow starts in", h("span.node", e.state))],
  StateRenamed: (e) =>
    note("The state is now named", h("span.node", [...Object.keys(e.parents ?? {}), e.state].join(" › "))),
  DeadlineSet: (e) => note(h("code", e.trigger), `is due in ${duration(e.at - e.time)}`),
  CancelRequested: (e) => note(`Asked to cancel: ${e.reason}`),
  TurnStarted: (e) => ["note minor", h("div.head", "Turn started", facts(e.owner))],
  TurnResumed: (e) => ["note minor", h("div.head", "Turn resumed", facts(e.owner))],
  ClaimsReleased: (e) => ["note minor", h("div.head", "Left for another process", facts(e.owner))],
  DeliveryRequested: (e) => ["note minor", h("div.head", `Replies go to the ${e.to}'s callback`)],
  DeliveryOwed: (e) => ["note minor", h("div.head", `Owed to the ${e.to}'s callback`, facts(e.status))],
  DeliveryStarted: (e) => ["note minor", h("div.head", "Delivery started", facts(e.owner))],
  DeliveryFailed: (e) => ["retry", head("Delivery failed, and is still owed"), failure(e.error)],
  DeliveryEnded: (e) =>
    e.error ? ["failure", head("Delivery given up"), failure(e.error)] : ["note minor", h("div.head", "Delivery done")],
  DeliveriesDropped: () => note("What was owed to callbacks was dropped"),
  MessageJoined: () => note("The message joined the running turn"),
  ContextTrimmed: (e) => note(`Trying ${e.model} again without ${leftOut(e)}`),
  HistorySummarised: (e) => [...note(`Summarised ${startOfHistory(e)}`, facts(tokens(e.usage))), text(e.text)],
  SummaryFailed: (e) => ["retry", head("No summary could be made", facts(tokens(e.usage))), failure(e.error)],
  HistoryImported(e, _, session) {
    const lines = e.messages.map(
      (message) => `${message.role}${message.withheld ? " (withheld)" : ""}: ${message.text}`,
    );
    const files = e.messages.map((message) => attachments(message, session));
    return [...note(`Began with ${count(e.messages.length, "message")}`), code(lines.join("\n")), files];
  },
  ConversationLinked: (e) => note("Works for", link(e.parent, e.parent)),
  AgentAssigned: (e) => note("Now belongs to the agent", h("code", json(e.agent?.name))),
  LabelsChanged: (e) => note("Labels", h("code", json(e.labels))),
  JournalCopied: () => note("Everything above was forked or imported"),
};

export function row(event, session) {
  const call = session.calls.get(callId(event)) ?? {};
  const [kind, ...content] = ROWS[event.type]?.(event, call, session) ?? note(event.type);
  const time = h("time", { title: `Event ${event.seq}, ${date(event.time)}` }, clock(event.time));
  const element = h("div", { className: `row ${kind}` }, time, h("i"), h("div.body", ...content));
  element.dataset.seq = event.seq;
  return element;
}

export function draftRow(draft, session) {
  const gap = draft.isTail && h("div.progress", "… The start was written before this page was listening.");
  const title = head("Agent", tag("busy", "writing"), inReplyTo(draft, session));
  const thinking = !draft.TextDelta && h("div.text.quiet", draft.ReasoningDelta.slice(-400));
  const body = h("div.body", title, gap, thinking || h("div.text", draft.TextDelta));
  return h("div.row.agent", h("time"), h("i"), body);
}

export const progressRow = (line) => h("div.row.note", h("time"), h("i"), h("div.body", progress(line)));
