// Typed settings. The server reads them as it reads a config, and gives every error and an estimate.
import { action, alertLine, field, html } from "./dom.js";

const TYPING_MILLISECONDS = 350;

export function settingField({ key, label, help, default: placeholder }, value = "") {
  const described = `${key}-help ${key}-error`;
  const input = html("input", {
    id: key, name: key, placeholder, value, autocomplete: "off", "aria-describedby": described,
  });
  return field(label, input,
    html("p", { id: `${key}-help`, class: "help" }, help),
    html("p", { id: `${key}-error`, class: "error" }));
}

/** `read` has the server read the form's fields, and `send` takes the overrides that they make. */
export function settingsForm({ attributes, children, button, read, send }) {
  const alert = alertLine();
  const estimate = html("p", { class: "estimate", role: "status" });
  let [timer, asked, wasSent] = [null, 0, false];

  async function check() {
    const turn = ++asked;
    const reading = await read(Object.fromEntries(new FormData(form)));
    if (turn !== asked) return reading;
    estimate.textContent = reading.estimate;
    alert.textContent = reading.errors[""] ?? "";
    for (const input of form.querySelectorAll("input[name]")) {
      // An empty field is no error until the form is sent.
      const error = (wasSent || input.value) && reading.errors[input.name];
      input.setAttribute("aria-invalid", Boolean(error));
      input.parentElement.querySelector(".error").textContent = error || "";
      if (error) input.closest("details")?.setAttribute("open", "");
    }
    return reading;
  }

  function checkSoon() {
    clearTimeout(timer);
    timer = setTimeout(() => form.isConnected && check().catch(() => {}), TYPING_MILLISECONDS);
  }

  const onsubmit = action(alert, async () => {
    clearTimeout(timer);
    wasSent = true;
    const { set, errors } = await check();
    if (Object.keys(errors).length) form.querySelector("[aria-invalid=true]")?.focus();
    else await send(set);
  });
  const form = html("form", { ...attributes, onsubmit, oninput: checkSoon },
    children, estimate, alert, html("div", { class: "row" }, button));
  checkSoon();
  return form;
}
