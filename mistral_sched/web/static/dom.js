// Building the page. Strings only ever become text nodes, so a job's text stays text.

export const byId = (id) => document.getElementById(id);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const span = (kind, ...children) => html("span", { class: kind }, ...children);

/** Make `parent` hold `children`. Only what differs is touched, to keep focus and selections. */
export function show(parent, ...children) {
  const wanted = html("div", {}, ...children);
  const focused = parent.contains(document.activeElement) && document.activeElement;
  patch(parent, [...wanted.childNodes]);
  if (focused && focused !== document.activeElement) focusOn(focused.dataset.key, parent);
}

/** Focus what has this `data-key` within `parent`; if it has gone, the region that held it. */
export function focusOn(key, parent) {
  const same = [...parent.querySelectorAll("[data-key]")].find(({ dataset }) => dataset.key === key);
  (same ?? parent.closest("[tabindex]"))?.focus({ preventScroll: true });
}

/** Show a message in its box, or hide the box if there is none. */
export function notify(box, text) {
  show(box, text);
  box.hidden = !text;
}

function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (node instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) {
      patch(old, [...node.childNodes]);
    } else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

/** Each column is [heading, class, a function from a row to the cell's content]. */
export function table(columns, rows, empty) {
  if (!rows.length) return html("p", { class: "empty" }, empty);
  const headings = columns.map(([heading, kind]) => html("th", { class: kind }, heading));
  const cells = (row) =>
    columns.map(([heading, kind, cell]) =>
      html("td", { class: kind, "data-heading": heading }, cell(row) ?? span("muted", "–")),
    );
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, headings)),
    html("tbody", {}, rows.map((row) => html("tr", {}, cells(row)))),
  );
}

const TONES = {
  good: ["live", "running", "done"],
  warn: ["paused", "full", "told to stop"],
  bad: ["failed", "silent", "lost", "stopped"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state));
  return span(`badge ${tone ?? ""}`, state);
}

export const jobLink = ({ id }, text) =>
  html("a", { href: `#job=${encodeURIComponent(id)}`, class: "code", "data-key": id }, text);
