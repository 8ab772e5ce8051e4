// The list of sweeps, under the form.
import { json, repeat } from "./api.js";
import { action, alertLine, html, redraw } from "./dom.js";
import { submitForm } from "./form.js";
import { stateOf, titleOf, when } from "./words.js";

const row = (sweep) => html("tr", {},
  html("td", {}, html("a", { id: `sweep-${sweep.id}`, href: `#/sweeps/${sweep.id}` }, titleOf(sweep))),
  html("td", { class: "wide" }, `${sweep.kind === "check" ? "check" : "sweep"} of ${sweep.workload}`),
  html("td", { class: "wide" }, when(sweep.submitted)),
  html("td", {}, stateOf(sweep)));

const table = (sweeps) => html("table", { class: "sweeps" },
  html("tr", {}, ["Name", "Kind", "Submitted", "State"].map((title, column) =>
    html("th", { scope: "col", class: column % 3 ? "wide" : null }, title))),
  sweeps.map(row));

export async function showList(view, signal) {
  const form = html("div");
  const list = html("div");
  const alert = alertLine();
  const cursors = [];
  view.append(html("h1", { tabindex: -1 }, "Sweeps"), form, list, alert);

  const turn = (label, move) => html("button", {
    id: label, type: "button", onclick: action(alert, () => (move(), load())),
  }, label);

  async function load() {
    const cursor = cursors.at(-1);
    const page = await json(cursor ? `sweeps?cursor=${cursor}` : "sweeps", { signal });
    if (cursor !== cursors.at(-1)) return;
    redraw(list, page, () => [
      page.sweeps.length ? table(page.sweeps) : html("p", { class: "quiet" }, "No sweeps yet."),
      html("div", { class: "row" },
        cursor ? turn("Newer", () => cursors.pop()) : null,
        page.next ? turn("Older", () => cursors.push(page.next)) : null),
    ]);
  }

  await repeat(signal, 2000, async () => {
    if (!form.firstChild) form.append(submitForm(await json("page/forms", { signal })));
    await load();
  });
}
