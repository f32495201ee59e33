// The server's API. Every URL is relative, as the app may be mounted under a prefix.

const TOKEN = `token ${location.pathname}`;

export const pathOf = (id) => `conversations/${encodeURIComponent(id)}`;

export function setToken(token) {
  if (!/^[!-~]+$/.test(token.trim())) throw new Error("A token is one word of printable ASCII.");
  sessionStorage.setItem(TOKEN, token.trim());
}

/** JSON, with integers too large for a double kept as they were written. */
export function parse(text) {
  if (!(JSON.rawJSON && /\d{16}/.test(text))) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    /^-?\d{16,}$/.test(source ?? "") && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}

/** An error that trying again may cure. */
function unreachable(cause) {
  const error = new Error("The server can't be reached. Check that it is running, then try again.", { cause });
  throw Object.assign(error, { isOutage: true });
}

async function call(path, options) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const { status } = response;
  const { message = `The server answered ${status}.`, kind } = (await response.json().catch(() => ({}))).error ?? {};
  throw Object.assign(new Error(message), { status, kind, isOutage: [401, 502, 503, 504].includes(status) });
}

/** A server that has stopped answering must not pass for one that has no news. */
async function callForJson(path, seconds, options) {
  const response = await call(path, { ...options, signal: AbortSignal.timeout(seconds * 1000) });
  return parse(await response.text().catch(unreachable));
}

export const get = (path, seconds = 60) => callForJson(path, seconds);

export const getBlob = async (path) => (await call(path, {})).blob();

export const post = (path, body) =>
  callForJson(path, 60, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });

/** Pass on the events after `last` in batches, until the stream ends. EventSource could not send the token. */
export async function listen(id, last, signal, onOpen, onEvents) {
  const query = new URLSearchParams(last ? { after: last.seq, time: last.time } : {});
  const response = await call(`${pathOf(id)}/events?${query}`, { signal });
  onOpen(+response.headers.get("x-journal-end"));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read().catch(unreachable)).done;) {
    const end = chunk.value.lastIndexOf("\n") + 1;
    const lines = end ? (rest + chunk.value.slice(0, end)).split("\n") : [];
    rest = (end ? "" : rest) + chunk.value.slice(end);
    onEvents(lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6))));
  }
}
