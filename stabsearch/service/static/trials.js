// Reaching a trial: from its marks, and in a dialog that has an address of its own.
import { json, Refused, repeat } from "./api.js";
import { card, html, report } from "./dom.js";

// In pixels, for a finger and for a mouse.
const REACH = { touch: 16, mouse: 4 };
const ARROWS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

function openDialog(view, title, content, onclose) {
  const opener = document.activeElement.id;
  const dialog = html("dialog", { "aria-label": title },
    html("div", { class: "row" },
      html("h2", {}, title), html("button", { type: "button", onclick: () => dialog.close() }, "Close")),
    content);
  dialog.addEventListener("close", () => {
    dialog.remove();
    // The report may have been drawn again meanwhile.
    if (opener) document.getElementById(opener)?.focus({ preventScroll: true });
    onclose?.();
  });
  view.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Where marks lie too close to tell which was meant, ask. The arrow keys go from mark to mark. */
export function guideToTrials(view, plots) {
  // A browser moves a tap's click onto a link nearby, so the finger's own place is kept.
  let pressed = null;
  plots.addEventListener("pointerdown", (event) => (pressed = event));
  plots.addEventListener("click", (event) => {
    const chart = event.target.closest("figure svg");
    if (!chart || !event.detail || !pressed || event.ctrlKey || event.metaKey) return;
    const near = [...chart.querySelectorAll(".trial circle")].filter((mark) => {
      const { x, y, width } = mark.getBoundingClientRect();
      const distance = Math.hypot(x + width / 2 - pressed.clientX, y + width / 2 - pressed.clientY);
      return distance <= Math.max(width / 2, REACH[pressed.pointerType] ?? REACH.touch);
    }).map((mark) => mark.parentElement);
    if (!near.length) return;
    event.preventDefault();
    if (near.length === 1) return void (location.hash = near[0].getAttribute("href"));
    const links = near.map((mark) => html("li", {},
      html("a", { href: mark.getAttribute("href"), onclick: () => chooser.close() },
        mark.querySelector("title").textContent)));
    const chooser = openDialog(view, "Which trial?", html("ul", { class: "choices" }, links));
  });
  plots.addEventListener("keydown", (event) => {
    const marks = [...(event.target.closest("figure svg")?.querySelectorAll(".trial[id]") ?? [])];
    if (!ARROWS[event.key] || !marks.length) return;
    event.preventDefault();
    marks.at((marks.indexOf(event.target) + ARROWS[event.key]) % marks.length).focus();
  });
}

/** Gives a function that shows the trial of that number, or with none closes it. */
export function trialDialog(view, id, signal) {
  let dialog = null;
  return async function show(number, cameFromTheSweep) {
    const shown = dialog;
    dialog = null;
    shown?.close();
    if (!number) return;
    const content = html("div", {}, "Loading.");
    const own = (dialog = openDialog(view, `Trial ${number}`, content, () => {
      if (dialog !== own || signal.aborted) return;
      if (cameFromTheSweep) history.back();
      else location.replace(`#/sweeps/${id}`);
    }));
    // It stays current: a trial may still be running, and its diagnosis comes later.
    let last = null;
    await repeat(signal, 3000, async () => {
      if (dialog !== own) return true;
      try {
        const trial = await json(`sweeps/${id}/trials/${number}`, { signal });
        if (trial.html !== last) content.replaceChildren(report((last = trial.html)));
      } catch (error) {
        if (!(error instanceof Refused)) throw error;
        content.replaceChildren(card("Not found", "unsure", error.message));
      }
    });
  };
}
