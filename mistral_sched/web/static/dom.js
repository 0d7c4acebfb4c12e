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
  patch(parent, [...wanted.childNodes]);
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
    columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row) ?? span("faint", "–")));
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, headings)),
    html("tbody", {}, rows.map((row) => html("tr", {}, cells(row)))),
  );
}

const TONES = { live: "good", running: "good", failed: "bad", silent: "bad", stopped: "bad" };

export const badge = (state) => span(`badge ${TONES[state] ?? ""}`, state);

export const jobLink = (job, text) =>
  html("a", { href: `#job=${encodeURIComponent(job.id)}`, class: "code" }, text);
