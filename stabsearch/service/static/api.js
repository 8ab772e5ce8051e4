// Calls to the service. The token is kept for this tab only, and is never put in an address.

export class Refused extends Error {}

export const token = () => sessionStorage.getItem("token");

export function setToken(value) {
  if (value) sessionStorage.setItem("token", value);
  else sessionStorage.removeItem("token");
  dispatchEvent(new Event("tokenchange"));
}

export async function call(path, { body, signal, key, bearer = token() } = {}) {
  const headers = { Authorization: `Bearer ${bearer}` };
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  const method = body ? "POST" : "GET";
  const response = await fetch(`api/${path}`, { method, headers, signal, body: JSON.stringify(body) });
  if (response.status >= 500) throw new Error(`The service answered ${response.status}.`);
  document.getElementById("offline").hidden = true;
  if (response.ok) return response;
  if (response.status === 401) {
    if (bearer === token()) setToken(null);
    throw new Refused("That is not the service's token.");
  }
  throw new Refused((await response.json()).detail);
}

export const json = async (path, options) => (await call(path, options)).json();

/** Repeat `work` until it gives true or the view is left, bearing with a server that is down. */
export async function repeat(signal, milliseconds, work) {
  while (!signal.aborted) {
    try {
      if (await work()) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refused) throw error;
      document.getElementById("offline").hidden = false;
    }
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

/** Server-sent events, read by hand because EventSource cannot send the token. */
export async function* events(path, signal) {
  const response = await call(path, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}
