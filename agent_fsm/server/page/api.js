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

async function call(path, options = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error("The server can't be reached. Check that it is running, then try again.", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status, outcome: body.status });
}

export const get = async (path) => parse(await (await call(path)).text());

export const getBlob = async (path) => (await call(path)).blob();

export async function post(path, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  return (await call(path, options)).json();
}

/** Pass on a conversation's events in batches until the stream ends. EventSource could not send the token. */
export async function listen(id, after, signal, onEvents) {
  const response = await call(`${pathOf(id)}/events?after=${after}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done;) {
    const end = chunk.value.lastIndexOf("\n") + 1;
    const lines = end ? (rest + chunk.value.slice(0, end)).split("\n") : [];
    rest = (end ? "" : rest) + chunk.value.slice(end);
    onEvents(lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6))));
  }
}
