// Calls to the service. The token is kept for this tab only, and is never put in an address.

export class Refused extends Error {}
export class Outage extends Error {}

export const token = () => sessionStorage.getItem("token");

export function setToken(value) {
  if (value) sessionStorage.setItem("token", value);
  else sessionStorage.removeItem("token");
  dispatchEvent(new Event("tokenchange"));
}

function endOutage() {
  document.getElementById("offline").hidden = true;
  for (const alert of document.querySelectorAll(".outage")) {
    alert.classList.remove("outage");
    alert.textContent = "The service is back. Try again.";
  }
}

export async function call(path, { body, signal, key, bearer = token() } = {}) {
  const headers = { Authorization: `Bearer ${bearer}` };
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  const request = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, request).catch(() => null);
  // A proxy answers in its own words, which are not JSON.
  const detail = response?.ok ? null : (await response?.json().catch(() => null))?.detail;
  if (!response || response.status >= 500) {
    throw new Outage(detail ?? "The service does not answer. Try again when it is back: nothing is lost.");
  }
  endOutage();
  if (response.ok) return response;
  if (response.status === 401) {
    if (bearer === token()) setToken(null);
    throw new Refused("That is not the service's token.");
  }
  throw new Refused(detail ?? `The request was refused, with status ${response.status}.`);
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
    // A tab in the background should not keep the server refitting.
    do await new Promise((resolve) => setTimeout(resolve, milliseconds));
    while (document.hidden && !signal.aborted);
  }
}
