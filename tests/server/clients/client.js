// One real chat client, driven by a test: node client.js ai6|ai7|ag-ui ORIGIN CHAT_ID.
// Each line of input is [command, ...arguments]. Each line of output is the client's screen, once that command ends.

import { createInterface } from "node:readline";

const [kind, origin, id] = process.argv.slice(2);
const headers = { "x-user": "ada" };
const load = async (route) => (await fetch(`${origin}/${route}/${id}`, { headers })).json();
let onChange = () => {};

async function aiSdk() {
  const ai = await import(kind);
  // What the React, Vue and Svelte packages each supply to AbstractChat.
  const state = {
    status: "ready",
    messages: [],
    snapshot: (thing) => structuredClone(thing),
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    replaceMessage(index, message) {
      state.messages = state.messages.toSpliced(index, 1, structuredClone(message));
      onChange();
    },
  };
  let onFinish = () => {};
  const chat = new (class extends ai.AbstractChat {})({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api: `${origin}/ai-sdk`, headers }),
    sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
    onFinish: () => setImmediate(onFinish),
  });
  const describe = (role, part) => {
    if (ai.isToolUIPart(part)) {
      const result = part.state === "output-denied" ? "denied" : (part.output ?? part.errorText);
      return [`call: ${ai.getToolName(part)} ${JSON.stringify(part.input)}`, ...(result ? [`result: ${result}`] : [])];
    }
    if (part.type === "file") return [`file: ${part.mediaType}`];
    return part.text ? [`${part.type === "text" ? role : "reasoning"}: ${part.text}`] : [];
  };
  const waiting = () => chat.lastMessage?.parts.filter((part) => part.state === "approval-requested") ?? [];
  return {
    screen: () => ({
      lines: chat.messages.flatMap(({ role, parts }) => parts.flatMap((part) => describe(role, part))),
      waiting: waiting().length,
      error: chat.error?.message ?? null,
    }),
    send: (text, url) => chat.sendMessage({ text, files: url && [{ type: "file", mediaType: "image/png", url }] }),
    edit(index, text) {
      const { id: messageId, parts } = chat.messages.filter((message) => message.role === "user")[index];
      return chat.sendMessage({ text, messageId, files: parts.filter((part) => part.type === "file") });
    },
    regenerate: () => chat.regenerate(),
    decide: (approved) =>
      new Promise((resolve) => {
        onFinish = resolve;
        for (const part of waiting()) chat.addToolApprovalResponse({ id: part.approval.id, approved });
      }),
    reconnect: () => chat.resumeStream(),
    async reload() {
      chat.messages = await ai.validateUIMessages(await load("ai-sdk"));
      chat.clearError();
    },
  };
}

async function agUi() {
  const { HttpAgent } = await import("@ag-ui/client");
  let agent, error;
  const begin = (config) => {
    agent = new HttpAgent({ url: `${origin}/ag-ui`, threadId: id, headers, ...config });
    agent.subscribe({
      onMessagesChanged: () => onChange(),
      onRunErrorEvent: ({ event }) => void (error = event.message),
    });
  };
  begin();
  const run = (parameters) => {
    error = null;
    return agent.runAgent(parameters).catch((failure) => (error = failure.message));
  };
  const describe = ({ role, content, toolCalls = [], error }) => {
    const parts = typeof content === "string" ? [{ text: content }] : (content ?? []);
    const label = role === "tool" ? "result" : role;
    if (error?.includes("denied")) return ["result: denied"];
    return [
      ...parts.filter((part) => part.source).map((part) => `file: ${part.source.mimeType}`),
      ...parts.filter((part) => part.text).map((part) => `${label}: ${part.text}`),
      ...toolCalls.map((call) => `call: ${call.function.name} ${call.function.arguments}`),
    ];
  };
  const upTo = (index) => {
    const question = agent.messages.filter((message) => message.role === "user").at(index);
    return [agent.messages.slice(0, agent.messages.indexOf(question)), question];
  };
  return {
    screen: () => ({ lines: agent.messages.flatMap(describe), waiting: agent.pendingInterrupts.length, error }),
    send(text, url) {
      const image = url && { type: "image", source: { type: "data", mimeType: "image/png", value: url.split(",")[1] } };
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content: url ? [{ type: "text", text }, image] : text });
      return run();
    },
    edit(index, text) {
      const [before, question] = upTo(index);
      const files = Array.isArray(question.content) ? question.content.filter((part) => part.source) : [];
      agent.setMessages([...before, { ...question, content: [{ type: "text", text }, ...files] }]);
      return run();
    },
    regenerate() {
      agent.setMessages(upTo(-1).flat());
      return run();
    },
    decide(approved) {
      const entry = (interrupt) => ({ interruptId: interrupt.id, status: "resolved", payload: { approved } });
      return run({ resume: agent.pendingInterrupts.map(entry) });
    },
    reconnect: () => run(),
    reload() {
      begin();
      return run();
    },
  };
}

const client = await (kind === "ag-ui" ? agUi() : aiSdk());
let started;
const commands = {
  ...client,
  /** Send a message, and return as soon as some words are on the screen. */
  start: (text, words) =>
    new Promise((resolve) => {
      onChange = () => client.screen().lines.some((line) => line.includes(words)) && resolve();
      started = client.send(text);
    }),
  finish: () => started,
};
console.error = () => {}; // AG-UI's client prints each failure that it also throws.
for await (const line of createInterface({ input: process.stdin })) {
  const [command, ...rest] = JSON.parse(line);
  await commands[command](...rest);
  console.log(JSON.stringify(client.screen()));
}
