// Sending a command. None waits for its turn, as a browser allows a site only six connections.

import { pathOf, post } from "./api.js";
import { report } from "./problems.js";

export const randomId = () => crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

/** For a command that names what it acts on, such as an approval, and so can't take effect twice. */
export function command(session, route, body) {
  report(null);
  return post(`${pathOf(session.id)}/${route}`, body);
}

/**
 * For a command that starts work. It keeps its id until the server has confirmed it, even across a reload,
 * so that trying it again can't run it twice.
 */
export async function submit(session, route, body) {
  const whole = JSON.stringify([location.pathname, session.id, route, body]);
  const key = `unconfirmed ${whole.length} ${whole.slice(0, 2000)}`;
  const id = sessionStorage.getItem(key) ?? `inspector-${randomId()}${randomId()}`;
  const hadArrived = session.messages.has(id);
  sessionStorage.setItem(key, id);
  try {
    await command(session, route, { ...body, message_id: id, wait: false });
  } catch (error) {
    if (error.kind === "ReusedIdError") sessionStorage.removeItem(key);
    throw error;
  }
  sessionStorage.removeItem(key);
  if (hadArrived) report({ message: "The first try had arrived, so it was not run again." });
}
