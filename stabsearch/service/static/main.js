// Chooses the view from the address: signing in, the list, a sweep, a trial or a comparison.
import { call, setToken, token } from "./api.js";
import { showComparison } from "./compare.js";
import { action, alertLine, field, html } from "./dom.js";
import { showList } from "./list.js";
import { showSweep } from "./sweep.js";
import { trialDialog } from "./trials.js";

const view = document.getElementById("view");
const signOut = document.getElementById("sign-out");
let leaving = new AbortController();
// The sweep that is shown, which stays while its trials are opened and closed.
let current = null;

function showSignIn() {
  const input = html("input", { id: "token", type: "password", required: true, autocomplete: "current-password" });
  const alert = alertLine();
  const onsubmit = action(alert, async () => {
    const bearer = input.value.trim();
    await call("workloads", { bearer: bearer.replace(/[^!-~]/g, "?") });
    setToken(bearer);
  });
  view.append(html("form", { class: "narrow", onsubmit },
    html("h1", {}, "Sign in"),
    html("p", { class: "quiet" }, "Use the token that the service was started with, or that it printed."),
    field("Token", input),
    alert,
    html("div", { class: "row" }, html("button", { class: "main" }, "Sign in"))));
  input.focus();
}

async function route(event) {
  const [, id, trial] = location.hash.match(/^#\/sweeps\/(\w+)(?:\/trials\/(\d+))?$/) ?? [];
  if (id && id === current?.id && token()) {
    return current.showTrial(trial, event?.oldURL?.endsWith(`#/sweeps/${id}`));
  }
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  current = null;
  view.replaceChildren();
  document.title = "stabsearch";
  signOut.hidden = !token();
  document.getElementById("offline").hidden = true;
  if (!token()) return showSignIn();
  const compared = location.hash.match(/^#\/compare\/(\w+)\/(\w+)$/)?.slice(1);
  const cursors = location.hash.match(/^#\/older\/(\d+(?:,\d+)*)$/)?.[1].split(",") ?? [];
  try {
    const shown = id ? showSweep(view, id, signal)
      : compared ? showComparison(view, ...compared, signal) : showList(view, cursors, signal);
    view.querySelector("h1").focus();
    current = id && { id, showTrial: trialDialog(view, id, signal) };
    await Promise.all([shown, current?.showTrial(trial, false)]);
  } catch (error) {
    if (!signal.aborted) view.append(html("p", { class: "answer bad", role: "alert" }, error.message));
  }
}

signOut.addEventListener("click", () => setToken(null));
addEventListener("hashchange", route);
addEventListener("tokenchange", route);
route();
