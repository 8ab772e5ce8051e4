// The list of sweeps, under the form.
import { json, repeat } from "./api.js";
import { html, redraw } from "./dom.js";
import { submitForm } from "./form.js";
import { stateOf, titleOf, when } from "./words.js";

const row = (sweep) => html("tr", {},
  html("td", {}, html("a", { id: `sweep-${sweep.id}`, href: `#/sweeps/${sweep.id}` }, titleOf(sweep))),
  html("td", { class: "wide" }, `${sweep.kind === "run" ? "sweep" : sweep.kind} of ${sweep.workload}`),
  html("td", { class: "wide" }, when(sweep.submitted)),
  html("td", {}, stateOf(sweep)));

const table = (sweeps) => html("table", { class: "sweeps" },
  html("tr", {}, ["Name", "Kind", "Submitted", "State"].map((title, column) =>
    html("th", { scope: "col", class: column % 3 ? "wide" : null }, title))),
  sweeps.map(row));

const addressOf = (cursors) => (cursors.length ? `#/older/${cursors.join(",")}` : "#/");

/** `cursors` has those of the pages up to this one. What is running heads every page. */
export async function showList(view, cursors, signal) {
  const form = html("div");
  const list = html("div");
  const cursor = cursors.at(-1);
  view.append(html("h1", { tabindex: -1 }, cursor ? "Older sweeps" : "Sweeps"), form, list);

  const turn = (label, to) =>
    html("button", { id: label, type: "button", onclick: () => (location.hash = addressOf(to)) }, label);

  await repeat(signal, 2000, async () => {
    if (!cursor && !form.firstChild) form.append(submitForm(await json("page/forms", { signal })));
    const page = await json(cursor ? `sweeps?cursor=${cursor}` : "sweeps", { signal });
    const running = (await json("sweeps?state=running&limit=200", { signal })).sweeps;
    const sweeps = [...running, ...page.sweeps.filter(({ id }) => !running.some((each) => each.id === id))];
    redraw(list, [sweeps, page.next], () => [
      sweeps.length ? table(sweeps) : html("p", { class: "quiet" }, "No sweeps yet."),
      html("div", { class: "row" },
        cursor ? turn("Newer", cursors.slice(0, -1)) : null,
        page.next ? turn("Older", [...cursors, page.next]) : null),
    ]);
  });
}
