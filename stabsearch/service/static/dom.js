// Building blocks. Text enters the page as text nodes, and HTML only as the report's own, escaped.
import { Outage } from "./api.js";

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

/** A part of the report, as the server drew it. */
export const report = (markup) => Object.assign(html("div"), { innerHTML: markup });

const drawn = new WeakMap();

/** Draw again if `data` has changed. By their ids, folds, scrolled tables and the focus stay as they were. */
export function redraw(parent, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(parent) === text) return;
  drawn.set(parent, text);
  const active = parent.contains(document.activeElement) && document.activeElement;
  const open = [...parent.querySelectorAll("details[open]")].map(({ id }) => id);
  const scrolled = [...parent.querySelectorAll(".scroll")].map((each) => [each.id, each.scrollLeft, each.scrollTop]);
  parent.replaceChildren();
  filled(parent, {}, [draw(data)]);
  for (const fold of parent.querySelectorAll("details")) fold.open ||= open.includes(fold.id);
  for (const [id, left, top] of scrolled) document.getElementById(id)?.scrollTo(left, top);
  if (!active) return;
  const same = document.getElementById(active.id || active.parentElement?.id);
  // Never another control, which a second Enter would press. Tab goes on from the parent.
  if (!same) parent.tabIndex = -1;
  (same?.querySelector("summary") ?? same ?? parent).focus({ preventScroll: true });
}

export function field(label, control, ...more) {
  return html("div", {}, html("label", { for: control.id }, label), control, more);
}

export const card = (title, tone, text) =>
  html("section", { class: `answer ${tone}` }, html("h3", {}, title), html("p", { class: "text" }, text));

/** What is said of an outage is taken back by the next call that is answered. */
export function say(alert, text, isOutage = false) {
  alert.textContent = text;
  alert.classList.toggle("outage", isOutage);
}

/** An event handler that shows what went wrong in `alert`, and ignores a double click. */
export function action(alert, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    say(alert, "");
    try {
      await work();
    } catch (error) {
      say(alert, error.message, error instanceof Outage);
    }
    busy = false;
  };
}

export const alertLine = () => html("p", { class: "error", role: "alert" });
