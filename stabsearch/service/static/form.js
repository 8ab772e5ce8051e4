// The form that starts a sweep, a check or a rescue.
import { json } from "./api.js";
import { field, html, redraw } from "./dom.js";
import { settingField, settingsForm } from "./settings.js";

const KINDS = [["run", "Sweep"], ["check", "Check one config"], ["rescue", "Rescue a job that broke"]];
const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function submitForm(forms) {
  // By the controls' ids. It outlasts a change of workload, a visit to a sweep and a reload.
  const typed = JSON.parse(sessionStorage.getItem("form") ?? "{}");
  const choice = (id, options) => html("select", { id },
    options.map(([value, text]) => html("option", { value, selected: value === typed[id] }, text)));
  const workload = choice("workload", Object.keys(forms).map((name) => [name, name]));
  const kind = choice("kind", KINDS);
  const name = html("input", { id: "name", maxlength: 100, value: typed.name });
  const settings = html("div");
  // Sending the same form again after a lost answer must not queue a second sweep.
  let key = randomKey();

  function drawSettings() {
    for (const option of kind.options) option.disabled = !forms[workload.value][option.value];
    if (!forms[workload.value][kind.value]) kind.value = "run";
    const fields = forms[workload.value][kind.value];
    const grid = (usual) => html("div", { class: "fields" },
      fields.filter((each) => each.usual === usual).map((each) => settingField(each, typed[each.key])));
    const open = fields.some((each) => !each.usual && typed[each.key]);
    redraw(settings, [workload.value, kind.value], () => [
      grid(true), html("details", { id: "more", open }, html("summary", {}, "More settings"), grid(false)),
    ]);
  }

  const request = () => ({ workload: workload.value, kind: kind.value });
  const form = settingsForm({
    attributes: { class: "panel" },
    children: [
      html("h2", {}, "Start one"),
      html("div", { class: "fields" },
        field("Workload", workload), field("Kind", kind), field("Name (optional)", name)),
      html("p", { class: "quiet" }, "An empty field keeps the workload's own value, which is shown in grey where it is known."),
      settings,
    ],
    button: html("button", { class: "main" }, "Start"),
    read: (fields) => json("page/drafts", { body: { ...request(), fields } }),
    async send({ set, within }) {
      const { id } = await json("sweeps", { body: { ...request(), name: name.value, set, within }, key });
      location.hash = `#/sweeps/${id}`;
    },
  });
  form.addEventListener("input", ({ target }) => {
    typed[target.id] = target.value;
    sessionStorage.setItem("form", JSON.stringify(typed));
    key = randomKey();
    drawSettings();
  });
  drawSettings();
  return form;
}
