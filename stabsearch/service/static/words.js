// How a sweep's state reads. What it found is worded by the server, as it is in the report.
import { html } from "./dom.js";

const ANSWERS = {
  recommended: ["recommended", "good"],
  go: ["go", "good"],
  no_go: ["no-go", "bad"],
  no_stable_setting: ["no stable setting", "bad"],
  failed: ["failed", "bad"],
};

export const hasEnded = (sweep) => !["queued", "running"].includes(sweep.state);
export const titleOf = (sweep) => sweep.name || `${sweep.workload} ${sweep.id}`;
export const when = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function badge(word, prefix = "") {
  const [text, tone] = ANSWERS[word] ?? [word, "unsure"];
  return html("span", { class: `badge ${tone}` }, prefix + text);
}

function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function progressLine({ state, position, progress }) {
  if (state === "queued") return `Number ${position} in the queue`;
  if (state !== "running") return "";
  if (!progress) return "Starting";
  const left = progress.seconds_left == null ? "" : `, about ${duration(progress.seconds_left)} left`;
  const trials = `${progress.trials} ${progress.trials === 1 ? "trial" : "trials"}`;
  return `${progress.stage}: ${trials}, ${progress.failures} failed${left}`;
}

export const stateOf = (sweep) => [
  badge(sweep.answer ?? sweep.state), " ",
  sweep.earlier_answer && [badge(sweep.earlier_answer, "earlier: "), " "],
  progressLine(sweep),
];
