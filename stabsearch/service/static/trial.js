// One trial, in a dialog: how it ended, its curves and its diagnosis.
import { card, html } from "./dom.js";
import { curvePlot } from "./plots.js";

function outcomeCard(trial) {
  const ending = trial.steps < trial.planned_steps
    ? `Ended at step ${trial.steps} of ${trial.planned_steps}.` : `Ran all its ${trial.steps} steps.`;
  const lines = [
    `${ending} Seed ${trial.seed}; a ${trial.kind} trial.`,
    trial.phase && `Phase of the first bad value: ${trial.phase}.`,
    trial.detail,
  ];
  const tone = trial.failed ? "bad" : trial.outcome === "stable" ? "good" : "unsure";
  return card({ title: `Outcome: ${trial.outcome}`, subject: trial.settings, tone, lines: lines.filter(Boolean) });
}

function diagnosis(id, trial) {
  if (!trial.explanation) {
    return trial.failed && html("p", { class: "quiet" },
      `This failure has not been replayed. To do that, run in the service's data folder: `,
      html("code", {}, `stabsearch diagnose sweeps/${id} --trial ${trial.number}`));
  }
  const replayed = trial.diagnosis.trial;
  return [
    replayed != null && replayed !== trial.number &&
      html("p", { class: "quiet" }, `Trial ${replayed} failed in the same way, and was replayed:`),
    card(trial.explanation),
  ];
}

export function openTrial(view, id, trial) {
  const opener = document.activeElement.id;
  const onclose = () => {
    dialog.remove();
    // The map may have been drawn again meanwhile.
    if (opener) document.getElementById(opener)?.focus({ preventScroll: true });
  };
  const curves = Object.entries(trial.curves).filter(([, points]) => points.length);
  const dialog = html("dialog", { "aria-labelledby": "trial-title", onclose },
    html("div", { class: "row" },
      html("h2", { id: "trial-title" }, `Trial ${trial.number}`),
      html("button", { type: "button", onclick: () => dialog.close() }, "Close")),
    outcomeCard(trial),
    diagnosis(id, trial),
    html("div", { class: "plots" }, curves.map(([name, points]) => curvePlot(name, points))));
  view.querySelector("dialog")?.remove();
  view.append(dialog);
  dialog.showModal();
}
