// Chooses the view from the address: signing in, the list, or one sweep.
import { call, setToken, token } from "./api.js";
import { action, alertLine, field, html } from "./dom.js";
import { showList } from "./list.js";
import { showSweep } from "./sweep.js";

const view = document.getElementById("view");
const signOut = document.getElementById("sign-out");
let leaving = new AbortController();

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

async function route() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  view.replaceChildren();
  document.title = "stabsearch";
  signOut.hidden = !token();
  if (!token()) return showSignIn();
  const id = location.hash.match(/^#\/sweeps\/(\w+)$/)?.[1];
  try {
    const shown = id ? showSweep(view, id, signal, route) : showList(view, signal);
    view.querySelector("h1").focus();
    await shown;
  } catch (error) {
    if (!signal.aborted) view.prepend(html("p", { class: "card bad", role: "alert" }, error.message));
  }
}

signOut.addEventListener("click", () => setToken(null));
addEventListener("hashchange", route);
addEventListener("tokenchange", route);
route();
