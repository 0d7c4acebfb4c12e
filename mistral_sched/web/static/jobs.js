// The list of jobs: filters, search and paging.

import { call } from "./api.js";
import { badge, byId, html, jobLink, show, span, table } from "./dom.js";
import { relativeTime } from "./format.js";

const TYPING_PAUSE = 250;
const COLUMNS = [
  ["Function", "text", (j) => [jobLink(j, j.function), j.error && span("line muted", j.error)]],
  ["State", "", (j) => badge(j.blocked ? "blocked" : j.state)],
  ["Queue", "wide muted", (j) => j.queue],
  ["Key", "wide text muted", (j) => j.key],
  ["Attempts", "wide number", (j) => j.attempt],
  ["Due", "number", (j) => relativeTime(j.run_at)],
];

const form = byId("filters");
let starts = [null]; // the cursor of each page up to this one
let next = null;
let latest = 0;
let typing;

async function load() {
  const request = ++latest;
  const filters = Object.fromEntries(new FormData(form));
  filters.text = filters.text.trim();
  try {
    const page = await call("jobs", { ...filters, after: starts.at(-1) });
    if (request === latest) showPage(page, filters);
  } catch (error) {
    if (request === latest) show(byId("jobs-note"), span("bad", error.message));
  }
}

function showPage(page, filters) {
  next = page.next;
  const order = filters.state === "failed" ? "latest first" : "in due order";
  const empty = next ? "No match so far." : "No job matches. A job that has finished is removed.";
  show(byId("jobs"), table(COLUMNS, page.jobs, empty));
  show(byId("jobs-note"), `Page ${starts.length}, ${order}`);
  show(byId("next"), page.cut_short ? "Keep searching" : "Next");
  byId("next").disabled = !next;
  byId("previous").disabled = starts.length === 1;
}

function turnTo(pages) {
  starts = pages;
  byId("next").disabled = byId("previous").disabled = true;
  show(byId("jobs-note"), "Searching…");
  load();
}

/** Rows do not move under the pointer, and a search, which may be costly, is not repeated. */
export async function refreshJobs({ queues }, force = false) {
  const names = new Set([...queues.map(({ name }) => name), form.queue.value].filter(Boolean));
  const chosen = form.queue.value;
  const options = [...names].map((name) => html("option", { value: name }, name));
  show(form.queue, html("option", { value: "" }, "All queues"), options);
  form.queue.value = chosen;
  const pointed = matchMedia("(hover: hover)").matches && byId("jobs").matches(":hover");
  if (force || !latest || !(pointed || form.text.value || chosen)) await load();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  turnTo([null]);
});
form.addEventListener("input", (event) => {
  clearTimeout(typing);
  typing = setTimeout(turnTo, event.target === form.text ? TYPING_PAUSE : 0, [null]);
});
byId("next").addEventListener("click", () => turnTo([...starts, next]));
byId("previous").addEventListener("click", () => turnTo(starts.slice(0, -1)));
byId("jobs").addEventListener("click", (event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed) {
    event.target.closest("tr")?.querySelector("a")?.click();
  }
});
byId("stages").addEventListener("click", (event) => {
  const tile = event.target.closest("button");
  if (!tile) return;
  form.reset();
  form.state.value = tile.dataset.state;
  turnTo([null]);
  byId("jobs-card").scrollIntoView();
});
