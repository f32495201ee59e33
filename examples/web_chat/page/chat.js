// A chat page that speaks AG-UI. Text is only ever added as text nodes, so nobody's words can become markup.

const RECONNECT_MS = 1000;
const $ = (id) => document.getElementById(id);
const newId = () => crypto.randomUUID();

let chat; // The open chat: its id, messages and interrupts, and the run that it is reading, if any.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const button = (label, onclick, className = "") => element("button", { type: "button", onclick, className }, label);

const pathTo = (route) => `agent/conversations/${encodeURIComponent(chat.id)}/${route}`;

class Refusal extends Error {}

async function request(method, path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal });
  if (response.ok) return response;
  const problem = await response.json();
  throw new Refusal(problem.error?.message ?? problem.detail);
}

// The protocol.

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

function messageWith(id, role) {
  const known = chat.messages.find((message) => message.id === id);
  return known ?? chat.messages[chat.messages.push({ id, role }) - 1];
}

function addText(role, { messageId, delta }) {
  const message = messageWith(messageId, role);
  message.content = (message.content ?? "") + delta;
}

const callWith = (id) => chat.messages.flatMap((message) => message.toolCalls ?? []).find((call) => call.id === id);

const HANDLERS = {
  RUN_STARTED: () => (chat.interrupts = []),
  MESSAGES_SNAPSHOT: (event) => (chat.messages = event.messages),
  TEXT_MESSAGE_CONTENT: (event) => addText("assistant", event),
  REASONING_MESSAGE_CONTENT: (event) => addText("reasoning", event),
  TOOL_CALL_START({ parentMessageId, toolCallId: id, toolCallName: name }) {
    if (!callWith(id)) (messageWith(parentMessageId, "assistant").toolCalls ??= []).push({ id, function: { name } });
  },
  TOOL_CALL_ARGS: (event) => (callWith(event.toolCallId).function.arguments = event.delta),
  TOOL_CALL_RESULT: ({ messageId, toolCallId, content }) =>
    Object.assign(messageWith(messageId, "tool"), { toolCallId, content }),
  RUN_FINISHED: (event) => (chat.interrupts = event.outcome?.interrupts ?? []),
  RUN_ERROR: (event) => ($("error").textContent = event.message),
};

/** Reads a run to its end. The server has the history, so it needs only the message to act on, or none. */
async function run(input = {}) {
  chat.reading?.abort();
  const mine = chat;
  const { signal } = (mine.reading = new AbortController());
  render();
  while (!signal.aborted) {
    try {
      const body = { threadId: mine.id, runId: newId(), messages: [], ...input };
      const response = await request("POST", "agent/ag-ui", body, signal);
      $("error").textContent = "";
      input = {}; // It is stored, so a reconnection only has to follow.
      listChats();
      for await (const event of eventsOf(response)) {
        if (signal.aborted) return;
        HANDLERS[event.type]?.(event);
        if (["RUN_FINISHED", "RUN_ERROR"].includes(event.type)) mine.reading = null;
        render();
      }
      if (!mine.reading) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal) {
        mine.reading = null;
        $("error").textContent = error.message;
        return render();
      }
    }
    $("error").textContent = "The connection was lost. Reconnecting…";
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}

const ask = (id, content) => run({ messages: [{ id, role: "user", content }] });
const decide = (interruptId, approved) => run({ resume: [{ interruptId, status: "resolved", payload: { approved } }] });
const regenerate = (question) => run({ messages: [question], forwardedProps: { regenerate: true } });

// The page.

function editor(message, article) {
  const input = element("input", { value: message.content, ariaLabel: "Edited message", required: true });
  const form = element("form", {}, input, element("button", {}, "Save"), button("Cancel", render, "quiet"));
  form.onsubmit = (event) => {
    event.preventDefault();
    ask(message.id, input.value);
  };
  article.replaceChildren(form);
  input.focus();
}

function callCard({ id, function: { name, arguments: given } }) {
  const result = chat.messages.find((message) => message.toolCallId === id);
  const asks = !chat.reading && chat.interrupts.some((interrupt) => interrupt.toolCallId === id);
  const choices = [button("Approve", () => decide(id, true)), button("Deny", () => decide(id, false), "quiet")];
  return element(
    "div",
    { className: "call" },
    element("pre", {}, `${name} ${given ?? ""}`),
    result && element("p", {}, result.content),
    asks && element("div", { className: "actions" }, ...choices),
  );
}

function render() {
  const isIdle = !chat.reading && !chat.interrupts.length;
  const shown = chat.messages.filter((message) => message.role !== "tool" && (message.content || message.toolCalls));
  const articles = shown.map((message) => {
    const text = message.content && element("p", {}, message.content);
    const article = element("article", { className: message.role }, text, ...(message.toolCalls ?? []).map(callCard));
    if (message.role === "user" && isIdle) article.append(button("Edit", () => editor(message, article), "quiet"));
    return article;
  });
  const question = shown.findLast((message) => message.role === "user");
  if (question && isIdle) articles.push(button("Regenerate", () => regenerate(question), "quiet"));
  const log = $("messages");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  log.replaceChildren(...articles);
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
  $("send").disabled = !isIdle;
  $("stop").hidden = !chat.reading;
}

async function listChats() {
  const { conversations } = await (await request("GET", "agent/conversations?newest_first=true")).json();
  const link = ({ id, labels }) =>
    element("a", { href: `#${id}`, ariaCurrent: String(id === chat.id) }, labels.title ?? "Untitled");
  $("chats").replaceChildren(...conversations.map(link));
}

function openChat() {
  chat?.reading?.abort();
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  chat = { id: location.hash.slice(1), messages: [], interrupts: [] };
  run();
}

async function signIn(method, body) {
  await request(method, "session", body);
  location.replace(location.pathname);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value;
  const title = [...text].slice(0, 60).join("");
  if (!chat.messages.length) request("PATCH", pathTo("labels"), { labels: { title } }).then(listChats);
  ask(newId(), text);
  $("text").value = "";
};
$("stop").onclick = () => request("POST", pathTo("cancel"), {});
$("new").onclick = () => (location.hash = newId());
$("sign-out").onclick = () => signIn("DELETE");

const { account, accounts } = await (await request("GET", "session")).json();
$("accounts").append(...accounts.map((name) => button(name, () => signIn("POST", { account: name }))));
$("account").textContent = account;
$(account ? "app" : "sign-in").hidden = false;
if (account) {
  addEventListener("hashchange", openChat);
  openChat();
}
