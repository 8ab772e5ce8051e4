// Building blocks. Text only ever enters the page as text nodes, so it cannot become markup.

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

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const drawn = new WeakMap();

/** Draw again if `data` has changed, and keep the keyboard's place by the elements' ids. */
export function redraw(parent, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(parent) === text) return;
  drawn.set(parent, text);
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren();
  filled(parent, {}, [draw(data)]);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

export function field(label, control) {
  return html("div", {}, html("label", { for: control.id }, label), control);
}

/** Each column is [title, class, a function from a row to its cell]. */
export function table(columns, rows) {
  const heads = columns.map(([title, kind]) => html("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row)));
  return html("table", {},
    html("thead", {}, html("tr", {}, heads)),
    html("tbody", {}, rows.map((row) => html("tr", {}, cells(row)))));
}

export function card({ title, subject, tone, lines }) {
  return html("section", { class: `card ${tone}` },
    html("h3", {}, title),
    subject ? html("p", { class: "subject" }, subject) : null,
    html("ul", {}, lines.map((line) => html("li", {}, line))));
}

/** An event handler that shows what went wrong in `alert`, and ignores a double click. */
export function action(alert, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    alert.textContent = "";
    try {
      await work();
    } catch (error) {
      alert.textContent = error.message;
    }
    busy = false;
  };
}

export const alertLine = () => html("p", { class: "error", role: "alert" });
