// The form that starts a sweep or a check.
import { json } from "./api.js";
import { action, alertLine, field, html, redraw } from "./dom.js";
import { parsed, typed } from "./words.js";

// The keys that each kind shows at once. The rest are under "More settings".
const USUAL = {
  run: {
    "space.warmup_steps": "Warmup steps",
    "space.precision": "Precisions",
    "space.batch_size": "Batch sizes",
    job_steps: "Steps of the job",
    "budget.steps": "Budget in steps",
  },
  check: {
    "baseline.lr": "Learning rate",
    "baseline.warmup_steps": "Warmup steps",
    "baseline.precision": "Precision",
    "baseline.batch_size": "Batch size",
    job_steps: "Steps of the job",
  },
};

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function submitForm(workloads) {
  const workload = html("select", { id: "workload" }, workloads.map(({ name }) => html("option", {}, name)));
  const kind = html("select", { id: "kind" },
    html("option", { value: "run" }, "Sweep"), html("option", { value: "check" }, "Check one config"));
  const name = html("input", { id: "name", maxlength: 100 });
  const usual = html("div", { class: "fields" });
  const more = html("div", { class: "fields" });
  const alert = alertLine();
  // Sending the same form again after a lost answer must not queue a second sweep.
  let key = randomKey();

  function drawSettings() {
    const { settings } = workloads[workload.selectedIndex];
    const labels = USUAL[kind.value];
    const input = (setting) => field(labels[setting] ?? setting,
      html("input", { id: setting, name: setting, placeholder: typed(settings[setting]) }));
    const chosen = [workload.value, kind.value];
    redraw(usual, chosen, () => Object.keys(labels).map(input));
    redraw(more, chosen, () => Object.keys(settings).filter((each) => !labels[each]).map(input));
  }

  const onsubmit = action(alert, async () => {
    const given = [...new FormData(form)].filter(([, text]) => text.trim());
    const set = Object.fromEntries(given.map(([setting, text]) => [setting, parsed(text.trim())]));
    const body = { workload: workload.value, kind: kind.value, name: name.value, set };
    location.hash = `#/sweeps/${(await json("sweeps", { body, key })).id}`;
  });
  const oninput = () => (key = randomKey());
  const form = html("form", { class: "panel", onsubmit, oninput, onchange: drawSettings },
    html("h2", {}, "Start one"),
    html("div", { class: "fields" },
      field("Workload", workload), field("Kind", kind), field("Name (optional)", name)),
    usual,
    html("p", { class: "quiet" }, "An empty field keeps the workload's own value. Write lists as 0, 10, 40."),
    html("details", {}, html("summary", {}, "More settings"), more),
    alert,
    html("div", { class: "row" }, html("button", { class: "main" }, "Start")));
  drawSettings();
  return form;
}
