// Two sweeps compared, and the choice of the other one.
import { json, repeat } from "./api.js";
import { action, alertLine, field, html, redraw, report } from "./dom.js";
import { titleOf, when } from "./words.js";

const group = (label, sweeps) => sweeps.length > 0 && html("optgroup", { label }, sweeps.map((each) =>
  html("option", { value: each.id }, `${titleOf(each)} (${when(each.submitted)})`)));

export function compareFold(id) {
  const body = html("div");
  const alert = alertLine();
  const ontoggle = action(alert, async () => {
    if (!fold.open) return;
    const { sweeps } = await json("sweeps?limit=200");
    const others = sweeps.filter((each) => each.id !== id && (each.answer || each.earlier_answer));
    const { workload } = await json(`sweeps/${id}`);
    const old = html("select", { id: "old" },
      group(`Of ${workload}`, others.filter((each) => each.workload === workload)),
      group("Of other workloads", others.filter((each) => each.workload !== workload)));
    const onsubmit = action(alert, () => (location.hash = `#/compare/${old.value}/${id}`));
    body.replaceChildren(others.length
      ? html("form", { class: "row", onsubmit }, field("The old sweep", old), html("button", {}, "Compare"))
      : html("p", { class: "quiet" }, "No other sweep has an answer yet."));
  });
  const fold = html("details", { ontoggle }, html("summary", {}, "Compare with another sweep"), body, alert);
  return fold;
}

export async function showComparison(view, old, id, signal) {
  const body = html("div");
  view.append(
    html("h1", { tabindex: -1 }, "Two sweeps compared"),
    html("div", { class: "row" },
      html("a", { href: `#/sweeps/${old}` }, "The old one"),
      html("a", { href: `#/sweeps/${id}` }, "The new one"),
      html("a", { href: `#/compare/${id}/${old}` }, "Swap them")),
    body);
  await repeat(signal, 5000, async () => {
    redraw(body, (await json(`sweeps/${id}/compare/${old}`, { signal })).html, report);
  });
}
