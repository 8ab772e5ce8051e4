// Typed settings. The server reads them as it reads a config, and gives every error and an estimate.
import { Outage } from "./api.js";
import { action, alertLine, field, html, say } from "./dom.js";

const TYPING_MILLISECONDS = 350;
const RETRY_MILLISECONDS = 2000;

export function settingField({ key, label, help, default: placeholder }, value = "") {
  const described = `${key}-help ${key}-error`;
  const input = html("input", {
    id: key, name: key, placeholder, value, autocomplete: "off", "aria-describedby": described,
  });
  return field(label, input,
    html("p", { id: `${key}-help`, class: "help" }, help),
    html("p", { id: `${key}-error`, class: "error" }));
}

/** `read` has the server read the form's fields, and `send` takes what it has read. */
export function settingsForm({ attributes, children, button, read, send }) {
  const alert = alertLine();
  const estimate = html("p", { class: "estimate", role: "status" });
  let [timer, asked, wasSent] = [null, 0, false];

  async function check() {
    const turn = ++asked;
    const reading = await read(Object.fromEntries(new FormData(form)));
    if (turn !== asked) return reading;
    estimate.textContent = reading.estimate;
    say(alert, reading.errors[""] ?? "");
    for (const input of form.querySelectorAll("input[name]")) {
      // That a field is yet to be filled in is no error until the form is sent.
      const error = (wasSent || !reading.awaited.includes(input.name)) && reading.errors[input.name];
      input.setAttribute("aria-invalid", Boolean(error));
      input.parentElement.querySelector(".error").textContent = error || "";
      const fold = input.closest("details");
      if (error && form.contains(fold)) fold.open = true;
    }
    return reading;
  }

  function checkSoon(milliseconds = TYPING_MILLISECONDS) {
    clearTimeout(timer);
    timer = setTimeout(() => form.isConnected && check().catch((error) => {
      estimate.textContent = "";
      if (error instanceof Outage) checkSoon(RETRY_MILLISECONDS);
    }), milliseconds);
  }

  const onsubmit = action(alert, async () => {
    clearTimeout(timer);
    wasSent = true;
    const reading = await check();
    if (Object.keys(reading.errors).length) form.querySelector("[aria-invalid=true]")?.focus();
    else await send(reading);
  });
  const form = html("form", { ...attributes, onsubmit, oninput: () => checkSoon() },
    children, estimate, alert, html("div", { class: "row" }, button));
  checkSoon();
  return form;
}
