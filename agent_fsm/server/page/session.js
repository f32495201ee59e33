// One open conversation: its events, the event being looked at, and the server's view of that moment.
// Nothing is folded here. State, charts and data at an event come from the server.

import { writeAddress } from "./address.js";
import { get, getBlob, listen, pathOf } from "./api.js";
import { pause } from "./dom.js";
import { hasProblem, report } from "./problems.js";

const RETRY_MS = 500;
const ENDS_DRAFT = new Set(["ModelResponded", "ModelFailed", "TurnResumed"]);
/** None of these happens during a model call, and one of them comes before each. */
const BEFORE_CALL = new Set([...ENDS_DRAFT, "TurnStarted", "ToolFinished", "ModelPrompted", "ActionFinished"]);
const OF_MESSAGE = new Set(["MessageAccepted", "TurnStarted", "MessageJoined", "TurnEnded"]);

/** The call, approval or branch that an event is about. */
export const callId = (e) => e.approval?.id ?? e.approval_id ?? e.call_id ?? e.result?.call_id ?? e.key;

export class Session {
  events = [];
  /** By `callId`, what is known of it: `{asked, ToolStarted, ToolFinished, ApprovalRequested, ...}`. */
  calls = new Map();
  /** The same for each message: `{MessageAccepted, TurnStarted, MessageJoined, TurnEnded}`. */
  messages = new Map();
  /** The ids of the children that have been found. */
  children = new Set();
  /** The reply that is being streamed. If `isTail`, the stream was opened after it had begun. */
  draft = null;
  /** The latest progress line of each running call, by its id. That of an action or a hook is under "". */
  progress = new Map();
  /** The sequence number being looked at, or null to follow the end. Its event may not have arrived yet. */
  at = null;
  view = null;
  /** The view of the latest event that has been looked at, which is what the controls act on. */
  latest = null;
  #abort = new AbortController();
  #asking = false;
  /** By hash, a promise of a blob URL for each attachment that has been asked for. */
  #loaded = new Map();
  /** The call that a link asked for, until its first event has arrived. */
  #wantedCall = null;
  /** The last event when it began to follow the end. */
  #liveFrom = 0;
  /** The ids of the calls that are running, and how many have finished. */
  #toolRuns = { running: new Set(), finished: 0 };
  /** The numbers of the journal's last event when the stream opened, and of the last before a model call. */
  #openedAt = Infinity;
  #beforeCall = 0;

  constructor(id, { onChange, onLost }) {
    Object.assign(this, { id, onChange, onLost });
    this.#follow();
    this.#findChildren();
  }

  get seq() {
    return this.at ?? this.events.length;
  }

  /** The ids of the user's messages that no model is shown. */
  get withheld() {
    return this.latest?.withheld_messages ?? [];
  }

  /** Whether `view` is of another moment. Behind a busy conversation it may lag a little, as long as it keeps coming. */
  get isViewStale() {
    return !(this.view?.seq === this.seq || (this.view?.seq >= this.#liveFrom && !hasProblem("view")));
  }

  get closed() {
    return this.#abort.signal.aborted;
  }

  close() {
    for (const source of ["stream", "view", "action"]) report(null, source);
    this.#abort.abort();
    for (const url of this.#loaded.values()) url.then(URL.revokeObjectURL, () => {});
  }

  pathOfFile({ hash }) {
    return `${pathOf(this.id)}/attachments/${encodeURIComponent(hash)}`;
  }

  load(file) {
    if (!this.#loaded.has(file.hash)) {
      const url = getBlob(this.pathOfFile(file)).then(URL.createObjectURL);
      url.catch(() => this.#loaded.delete(file.hash));
      this.#loaded.set(file.hash, url);
    }
    return this.#loaded.get(file.hash);
  }

  /** Go where a link points: to an event, to the start of a call, or else to the end. */
  go({ at = null, call = null }) {
    const { ToolStarted, BranchStarted } = this.calls.get(call) ?? {};
    this.at = (ToolStarted ?? BranchStarted)?.seq ?? at;
    this.#wantedCall = this.at ? null : call;
    this.#liveFrom = this.at ? Infinity : this.events.length;
    this.#changed();
  }

  scrub(seq) {
    const last = this.events.length;
    this.go({ at: seq === null || seq > last || !last ? null : Math.max(1, seq) });
    writeAddress(this);
  }

  #changed() {
    this.onChange();
    this.#look();
  }

  #report(error, source) {
    if (!this.closed) report(error, source);
  }

  async #follow() {
    for (; !this.closed; await pause(RETRY_MS)) {
      // A browser allows a site six connections, so a tab that is out of sight gives up its stream.
      if (document.hidden) continue;
      const hiding = new AbortController();
      document.addEventListener("visibilitychange", () => hiding.abort(), { signal: hiding.signal });
      const onOpen = (end) => {
        this.#openedAt = end;
        this.#report(null, "stream");
        this.#changed();
      };
      try {
        const signal = AbortSignal.any([this.#abort.signal, hiding.signal]);
        await listen(this.id, this.events.at(-1), signal, onOpen, (events) => this.#take(events));
      } catch (error) {
        // The server has no such event any more: the conversation was deleted, or was kept only in memory.
        if (error.status === 400 && this.events.length && !this.closed) return this.onLost();
        if (!hiding.signal.aborted) this.#report(error, "stream");
      } finally {
        hiding.abort();
      }
      this.draft = null; // Its missing part will not be sent again.
      this.onChange();
    }
  }

  #take(events) {
    for (const event of events) {
      if (event.seq) {
        this.#record(event);
      } else if (event.type === "ProgressDelta") {
        this.progress.set(event.call_id, event.text);
      } else if (event.type.endsWith("Delta")) {
        const isTail = this.#beforeCall <= this.#openedAt;
        this.draft ??= { message_id: event.message_id, isTail, TextDelta: "", ReasoningDelta: "" };
        this.draft[event.type] += event.text;
      }
    }
    if (this.#wantedCall) this.go({ call: this.#wantedCall });
    this.#changed();
  }

  #record(event) {
    const { type, message_id } = event;
    const id = callId(event);
    this.events.push(event);
    if (id) this.calls.set(id, { ...this.calls.get(id), [type]: event });
    for (const call of event.message?.tool_calls ?? []) this.calls.set(call.id, { asked: call });
    if (OF_MESSAGE.has(type)) this.messages.set(message_id, { ...this.messages.get(message_id), [type]: event });
    if (BEFORE_CALL.has(type)) this.#beforeCall = event.seq;
    if (ENDS_DRAFT.has(type) || (type === "TurnEnded" && message_id === this.draft?.message_id)) this.draft = null;
    if (type !== "MessageAccepted") this.progress.delete("");
    if (event.result || type === "BranchFinished") this.progress.delete(id);
    if (type === "ToolStarted") this.#toolRuns.running.add(id);
    if (type === "ToolFinished" && this.#toolRuns.running.delete(id)) this.#toolRuns.finished++;
  }

  /** One request at a time, so a fast scrub skips the moments that it has already passed. */
  async #look() {
    const isCatchingUp = this.at === null && this.events.length < this.#openedAt;
    if (this.#asking || isCatchingUp) return;
    this.#asking = true;
    while (this.view?.seq !== this.seq && !this.closed) {
      const seq = this.seq;
      try {
        this.view = await get(`${pathOf(this.id)}/view?at=${seq}`);
        if (seq >= (this.latest?.seq ?? 0)) this.latest = this.view;
        this.onChange();
      } catch (error) {
        const isBadLink = seq === this.at && seq > this.events.length && [400, 404].includes(error.status);
        if (isBadLink) this.scrub(null);
        this.#report(error, isBadLink ? "action" : "view");
        this.onChange();
        await pause(RETRY_MS);
      }
    }
    this.#report(null, "view");
    this.#asking = false;
  }

  /** No event says that a call has a child, so the store is asked while calls run, and once after each. */
  async #findChildren() {
    for (let checked = 0; !this.closed; await pause(RETRY_MS)) {
      const { running, finished } = this.#toolRuns;
      if (document.hidden || (checked === finished && !running.size)) continue;
      try {
        for (let after = ""; after !== null;) {
          const query = new URLSearchParams({ parent: this.id, newest_first: true, after });
          const page = await get(`conversations?${query}`);
          after = this.children.has(page.conversations.at(-1)?.id) ? null : page.next;
          for (const { id } of page.conversations) this.children.add(id);
        }
        checked = finished;
        this.onChange();
      } catch {
        // The stream and the list report an outage.
      }
    }
  }
}
