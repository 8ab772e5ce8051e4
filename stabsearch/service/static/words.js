// How states, times and numbers read, and how typed values are read.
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
export const kindOf = (sweep) => (sweep.kind === "check" ? "check" : "sweep");
export const when = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function badge(sweep) {
  const word = sweep.answer ?? sweep.state;
  const [text, tone] = ANSWERS[word] ?? [word, "unsure"];
  return html("span", { class: `badge ${tone}` }, text);
}

function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function progressLine({ state, position, progress }) {
  if (state === "queued") return `Number ${position} in the queue`;
  if (state !== "running") return "";
  if (!progress) return "Starting";
  const left = progress.seconds_left == null ? "" : `, about ${duration(progress.seconds_left)} left`;
  return `${progress.stage}: ${progress.trials} trials${left}`;
}

export function number(value) {
  const size = Math.abs(value);
  const short = Number(value.toPrecision(3));
  return size && (size < 0.01 || size >= 1e5) ? short.toExponential().replace("+", "") : `${short}`;
}

export const typed = (value) => (value == null ? "" : [value].flat().join(", "));

/** `0, 10` is a list, `1e-4` a number, `true` a boolean, and anything else is text. */
export function parsed(text) {
  if (/\d,\d{3}(?!\d)|(^|[\s,[])0,\d/.test(text)) {
    throw new Error(`"${text}" is ambiguous. Write numbers as 2000 or 0.5, and lists as 0, 100.`);
  }
  const values = text.replace(/^\[(.*)\]$/, "$1").split(",").map((part) => {
    try {
      return JSON.parse(part);
    } catch {
      return part.trim();
    }
  });
  return values.length > 1 ? values : values[0];
}
