// One open conversation: its events, the event being looked at, and the server's view of that moment.
// Nothing is folded here. State, charts and data at an event come from the server.

import { get, getBlob, listen, pathOf } from "./api.js";
import { pause } from "./dom.js";

const ENDS_DRAFT = new Set(["ModelResponded", "ModelFailed", "TurnResumed"]);

export class Session {
  events = [];
  /** By call or approval id, what is known of it: `{asked, ToolStarted, ToolFinished, ApprovalRequested, ...}`. */
  calls = new Map();
  /** The reply that is being streamed. */
  draft = null;
  /** The latest progress line of each running call, by its id. That of an action or a hook is under "". */
  progress = new Map();
  /** The sequence number being looked at, or null to follow the end. */
  at = null;
  view = null;
  /** The view of the latest event that has been looked at, which is what the controls act on. */
  latest = null;
  #abort = new AbortController();
  #asking = false;
  /** By hash, a promise of a blob URL for each attachment that has been asked for. */
  #loaded = new Map();

  constructor(id, { onChange, onError, onLost }) {
    Object.assign(this, { id, onChange, onError, onLost });
    this.#follow();
    this.#look();
  }

  get seq() {
    return this.at ?? this.events.length;
  }

  /** The ids of the user's messages that no model is shown. */
  get withheld() {
    return this.latest?.withheld_messages ?? [];
  }

  get closed() {
    return this.#abort.signal.aborted;
  }

  close() {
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

  scrub(seq) {
    const last = this.events.length;
    this.at = seq === null || seq > last || !last ? null : Math.max(1, seq);
    this.onChange();
    this.#look();
  }

  async #follow() {
    while (!this.closed) {
      // A browser allows a site six connections, so a tab that is out of sight gives up its stream.
      if (document.hidden) {
        await pause(200);
        continue;
      }
      const hiding = new AbortController();
      document.addEventListener("visibilitychange", () => hiding.abort(), { signal: hiding.signal });
      try {
        const signal = AbortSignal.any([this.#abort.signal, hiding.signal]);
        await listen(this.id, this.events.length, signal, (events) => this.#take(events));
      } catch (error) {
        // The server has no such event any more: the conversation was deleted, or was kept only in memory.
        if (error.status === 400 && this.events.length) return this.onLost();
        if (error.status && !this.closed) this.onError(error);
      } finally {
        hiding.abort();
      }
      this.draft = null; // Its missing part will not be sent again.
      await pause(1000);
    }
  }

  #take(events) {
    for (const event of events) {
      if (event.seq) {
        this.events.push(event);
        const id = event.approval?.id ?? event.approval_id ?? event.call_id ?? event.result?.call_id ?? event.key;
        if (id) this.calls.set(id, { ...this.calls.get(id), [event.type]: event });
        for (const call of event.message?.tool_calls ?? []) this.calls.set(call.id, { asked: call });
        const endsTurn = event.type === "TurnEnded" && event.message_id === this.draft?.message_id;
        if (endsTurn || ENDS_DRAFT.has(event.type)) this.draft = null;
        if (event.type !== "MessageAccepted") this.progress.delete("");
        if (event.result || event.type === "BranchFinished") this.progress.delete(id);
      } else if (event.type === "ProgressDelta") {
        this.progress.set(event.call_id, event.text);
      } else if (event.type.endsWith("Delta")) {
        this.draft ??= { message_id: event.message_id, TextDelta: "", ReasoningDelta: "" };
        this.draft[event.type] += event.text;
      }
    }
    this.onChange();
    this.#look();
  }

  /** One request at a time, so a fast scrub skips the moments that it has already passed. */
  async #look() {
    if (this.#asking) return;
    this.#asking = true;
    try {
      while (this.view?.seq !== this.seq && !this.closed) {
        this.view = await get(`${pathOf(this.id)}/view?at=${this.seq}`);
        if (this.view.seq >= (this.latest?.seq ?? 0)) this.latest = this.view;
        this.onChange();
      }
    } catch (error) {
      if (error.status && !this.closed) this.onError(error);
    } finally {
      this.#asking = false;
    }
  }
}
