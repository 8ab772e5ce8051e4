// One sweep: its progress, its report as it fills in, and what can be done with it.
import { call, json, repeat } from "./api.js";
import { compareFold } from "./compare.js";
import { action, alertLine, card, html, redraw, report } from "./dom.js";
import { settingField, settingsForm } from "./settings.js";
import { guideToTrials } from "./trials.js";
import { hasEnded, stateOf, titleOf, when } from "./words.js";

const POLL_MILLISECONDS = 800;

function status(sweep) {
  const changes = Object.entries(sweep.set).map(([key, value]) => `${key} = ${[value ?? "none"].flat().join(", ")}`);
  const facts = [
    `Submitted ${when(sweep.submitted)} as ${sweep.workload}`,
    sweep.gpus.length && `GPU ${sweep.gpus.join(", ")}`,
    sweep.within && `within ${sweep.within} steps`,
    ...changes,
  ];
  const { steps, total_steps: total } = sweep.progress ?? {};
  return [
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    html("p", {}, stateOf(sweep)),
    sweep.state === "running" &&
      html("progress", { "aria-label": "Progress", value: total ? steps : null, max: total || null }),
    sweep.error && card("The sweep failed", "bad", sweep.error),
    sweep.extension_refused && card("It was not extended", "unsure", sweep.extension_refused),
  ];
}

async function download(path, name) {
  const href = URL.createObjectURL(await (await call(path)).blob());
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function extendForm(id, state, settings, refresh) {
  return settingsForm({
    attributes: { class: "extend" },
    children: html("div", { class: "fields" }, settings.map((each) => settingField(each))),
    button: html("button", { id: "extend" }, state === "done" ? "Extend" : "Carry on"),
    read: (fields) => json(`page/sweeps/${id}/drafts`, { body: { fields } }),
    send: ({ set }) => call(`sweeps/${id}/extend`, { body: { set } }).then(refresh),
  });
}

function controls(id, { state, files, earlier, extension }, alert, refresh) {
  const button = (text, work, kind) =>
    html("button", { id: text, type: "button", class: kind, onclick: action(alert, work) }, text);
  const file = (name) => button(`Download ${name}`,
    () => download(`sweeps/${id}/files/${encodeURIComponent(name)}?earlier=${earlier}`, name),
    name === "recommended.yaml" && !earlier ? "main" : null);
  const cancel = () => call(`sweeps/${id}/cancel`, { body: {} }).then(refresh);
  const form = extension && extendForm(id, state, extension, refresh);
  return [
    state === "open" && html("div", { class: "row" }, button("Cancel", cancel)),
    state === "done" ? null : form,
    html("div", { class: "row" }, files.map(file)),
    state === "done" && html("details", { id: "extension" }, html("summary", {}, "Extend this sweep"), form),
  ];
}

export async function showSweep(view, id, signal) {
  const title = html("h1", { tabindex: -1 }, "Sweep");
  const [state, answer, buttons, sections] = Array.from({ length: 4 }, () => html("div"));
  const alert = alertLine();
  const logText = html("pre", { tabindex: 0 });
  const log = html("details", {}, html("summary", {}, "Log"), logText);
  const comparing = compareFold(id);
  const body = html("div", { hidden: true }, answer, state, buttons, alert, comparing, sections, log);
  view.append(title, body);
  guideToTrials(view, sections);
  let [shown, turns] = [null, 0];

  async function refresh() {
    const turn = ++turns;
    const sweep = await json(`sweeps/${id}`, { signal });
    if (turn !== turns) return;
    title.textContent = titleOf(sweep);
    document.title = `${titleOf(sweep)} · stabsearch`;
    body.hidden = false;
    comparing.hidden = !(sweep.answer || sweep.earlier_answer);
    redraw(state, sweep, status);
    if (log.open) redraw(logText, (await (await call(`sweeps/${id}/log`, { signal })).text()) || "Nothing yet.", String);
    // A cancelled sweep may still be stopping. Any other changes only with its status.
    if (!["running", "cancelled"].includes(sweep.state) && JSON.stringify(sweep) === shown) return;
    const page = await json(`page/sweeps/${id}`, { signal });
    if (turn !== turns) return;
    shown = JSON.stringify(sweep);
    redraw(answer, page.answer, report);
    redraw(sections, page.report, report);
    const { files, earlier, extension } = page;
    const offer = { state: hasEnded(sweep) ? sweep.state : "open", files, earlier, extension };
    redraw(buttons, offer, () => controls(id, offer, alert, refresh));
  }

  await repeat(signal, POLL_MILLISECONDS, refresh);
}
